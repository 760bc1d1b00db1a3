// Draws the charts and the browser of groups. Recorded text only ever enters the page through textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const LONG_TEXT = 200; // characters from which a group takes the page's whole width
const COLUMNS = ["reward", "success", "advantage", "q", "weight", "share"];

function drawChart(node, chart) {
  // Fixed margins: automatic ones draw every chart twice.
  const axis = { gridcolor: "#eceff3", zeroline: false, ticklabelstandoff: 4, hoverformat: ".5~g" };
  const title = (own) => ({ ...own.title, standoff: 8, font: { size: 12 } });
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: "#5d6878" },
    margin: { l: chart.layout.yaxis.title.text ? 60 : 50, r: 14, t: 10, b: 44 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { namelength: 40 },
    ...chart.layout,
    xaxis: { ...axis, ...chart.layout.xaxis, title: title(chart.layout.xaxis) },
    yaxis: { ...axis, exponentformat: "e", ...chart.layout.yaxis, title: title(chart.layout.yaxis) },
  };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
  Plotly.newPlot(node, chart.traces, layout, config);
}

function add(parent, tag, className, text) {
  const node = parent.appendChild(document.createElement(tag));
  node.className = className;
  if (text !== undefined) node.textContent = text;
  return node;
}

function cellText(column, value) {
  if (value === null) return "n/a";
  if (column === "success") return value ? "yes" : "no";
  return column === "share" ? `${Math.round(value * 100)}%` : String(Number(value.toPrecision(3)));
}

function addGroup(parent, group) {
  const card = add(parent, "article", "card group");
  add(card, "pre", "prompt", group.prompt);
  const table = add(add(card, "div", "scroll"), "table", "");
  const columns = COLUMNS.filter((column) => column === "reward" || group.rows.some((row) => row[column] != null));
  const head = table.createTHead().insertRow();
  add(head, "th", "", "completion");
  columns.forEach((column) => add(head, "th", "number", column));

  const rewards = group.rows.map((row) => row.reward).filter((reward) => reward !== null);
  const lowest = Math.min(...rewards);
  const highest = Math.max(...rewards);
  const body = table.createTBody();
  for (const row of [...group.rows].sort((a, b) => (b.reward ?? lowest - 1) - (a.reward ?? lowest - 1))) {
    const best = row.success ?? (row.reward === highest && highest > lowest);
    const line = add(body, "tr", best ? "better" : "");
    add(add(line, "td", "text"), "pre", "", row.text);
    for (const column of columns) {
      const cell = add(line, "td", `number ${column}`, cellText(column, row[column]));
      if (column === "share") cell.style.setProperty("--share", `${(row.share ?? 0) * 100}%`);
    }
  }
}

function startBrowser() {
  const [run, batch, slider, filter, shown, list] = ["run", "batch", "slider", "filter", "shown", "group-list"].map(
    (id) => document.getElementById(id),
  );
  const batches = () => data.runs[run.selectedIndex].batches;
  const texts = (group) => [group.prompt, ...group.rows.map((row) => row.text)];

  function show(index) {
    batch.selectedIndex = slider.value = index;
    const { groups, total } = batches()[index];
    const wanted = filter.value.toLowerCase();
    const found = groups.filter((group) => texts(group).some((text) => text.toLowerCase().includes(wanted)));
    list.replaceChildren();
    list.classList.toggle("long", found.some((group) => group.rows.some((row) => row.text.length > LONG_TEXT)));
    found.forEach((group) => addGroup(list, group));
    shown.textContent = `${found.length} of ${total} groups`;
  }

  function showRun() {
    batch.replaceChildren(...batches().map(({ step, kind }) => new Option(`${step} (${kind})`)));
    slider.max = batches().length - 1;
    const lastTrained = batches().findLastIndex(({ kind }) => kind === "training");
    show(lastTrained < 0 ? batches().length - 1 : lastTrained);
  }

  run.replaceChildren(...data.runs.map(({ name }) => new Option(name)));
  run.addEventListener("change", showRun);
  batch.addEventListener("change", () => show(batch.selectedIndex));
  slider.addEventListener("input", () => show(Number(slider.value)));
  filter.addEventListener("input", () => show(batch.selectedIndex));
  showRun();
}

// One chart at a time, so that the verdict can be read while the rest is drawn. Placeholders are in the charts' order.
async function drawCharts() {
  for (const [index, node] of document.querySelectorAll(".chart").entries()) {
    drawChart(node, data.charts[index]);
    await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.classList.add("drawn");
}

if (data.runs.length) startBrowser();
drawCharts();
