"""Figures of training and evaluation, from plain values."""
