// Each prompt's modes before and after training.
const PROMPTS_AT_ONCE = 6;
const FATE_TONES = { lost: "worse", new: "better" };

function addModes(parent, view, prompt, wanted) {
  const card = add(parent, "article", "card modes");
  addPrompt(card, prompt, wanted);
  const table = add(card, "table", "");
  const sides = view.before ? [0, 1] : [1];
  const head = table.createTHead().insertRow();
  add(head, "th", "", "mode");
  for (const side of sides) {
    const title = add(head, "th", "number", side ? view.after : view.before);
    add(title, "div", "", `${prompt.successes[side]} of ${prompt.samples[side]} right`);
  }
  if (view.matched) add(head, "th", "fate");
  const body = table.createTBody();
  for (const mode of prompt.modes) {
    const line = add(body, "tr", FATE_TONES[mode.fate] ?? "");
    add(add(line, "td", ""), "pre", "", mode.label).title = mode.example;
    for (const side of sides) {
      const count = mode.counts[side];
      if (count) addShare(line, side ? "" : "before", count / prompt.successes[side]).title = counted(count, "sample");
      else add(line, "td", "number muted", "–");
    }
    if (view.matched) add(add(line, "td", "fate"), "span", mode.fate in FATE_TONES ? "tag" : "muted", mode.fate);
  }
  if (prompt.total > prompt.modes.length) add(card, "p", "note", `and ${prompt.total - prompt.modes.length} rarer ones`);
}

function showModes() {
  const view = data.modes[byId("modes-run").selectedIndex];
  const wanted = byId("modes-filter").value.toLowerCase();
  const texts = (prompt) => [prompt.prompt, prompt.benchmark, ...prompt.modes.map((mode) => mode.label)];
  const found = view.prompts.filter((prompt) => texts(prompt).some((text) => holds(text, wanted)));
  showCards(byId("mode-list"), byId("more-modes"), found, PROMPTS_AT_ONCE, (list, each) => addModes(list, view, each, wanted));

  const [before, after] = view.counts;
  const { lost = 0, kept = 0, new: gained = 0 } = view.fates;
  const totals = view.before ? `${counted(before, "mode")} before and ${after} after` : counted(after, "mode");
  const fates = view.matched ? `: ${lost} lost, ${kept} kept and ${gained} new` : "";
  byId("modes-summary").textContent = `${totals}, over ${counted(view.total, "solved prompt")}${fates}.`;
  byId("modes-note").textContent = [
    view.before && "The prompts that lost most come first.",
    view.matched && "Lost means not drawn again in these samples: a rare mode may only have been missed.",
    view.before && !view.matched && "This rule groups each evaluation by itself, so one mode may stand under two labels.",
    view.prompts.length < view.total && `The page holds ${view.prompts.length} prompts; the folder evaluations has all.`,
  ]
    .filter(Boolean)
    .join(" ");
}

if (data.modes.length) {
  byId("modes-run").replaceChildren(...data.modes.map(({ name }) => new Option(name)));
  byId("modes-run").addEventListener("change", showModes);
  byId("modes-filter").addEventListener("input", showModes);
  showModes();
}
