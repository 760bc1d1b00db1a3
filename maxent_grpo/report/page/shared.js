// What the page's parts share. Recorded text only ever enters the page through textContent and append.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const HEAD = { characters: 160, lines: 2 }; // what a folded text shows of its beginning ...
const TAIL = { characters: 320, lines: 5 }; // ... and of its end, where the answer is

function add(parent, tag, className, text) {
  const node = parent.appendChild(document.createElement(tag));
  node.className = className;
  if (text !== undefined) node.textContent = text;
  return node;
}

function addButton(parent, className, text, action) {
  const button = add(parent, "button", className, text);
  button.type = "button";
  button.onclick = action;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const holds = (text, wanted) => (text ?? "").toLowerCase().includes(wanted);

// A long text shows both of its ends, and a button for the middle. It is open if a search found something there.
function addText(parent, text, wanted) {
  const node = add(parent, "pre", "");
  const head = [...text].slice(0, HEAD.characters).join("").split("\n").slice(0, HEAD.lines).join("\n");
  const tail = [...text].slice(-TAIL.characters).join("").split("\n").slice(-TAIL.lines).join("\n");
  const middle = text.slice(head.length, Math.max(head.length, text.length - tail.length));
  const isShort = middle.length < HEAD.characters && middle.split("\n").length < TAIL.lines;
  if (isShort || (wanted && holds(text, wanted) && !holds(head, wanted) && !holds(tail, wanted))) {
    node.textContent = text;
    return;
  }
  node.append(head);
  addButton(node, "unfold", `… show ${counted(middle.length, "more character")} …`, () => (node.textContent = text));
  node.append(tail);
}

function addPrompt(card, { prompt, whole, benchmark }, wanted) {
  const box = add(card, "div", "prompt");
  if (benchmark) add(box, "span", "tag", benchmark);
  addText(box, prompt, wanted);
  if (whole) {
    const fold = add(box, "details", "");
    add(fold, "summary", "", "the whole prompt");
    add(fold, "pre", "", whole);
    fold.open = Boolean(wanted) && holds(whole, wanted) && !holds(prompt, wanted);
  }
}

function addShare(line, className, share) {
  const percent = Math.round(share * 100);
  const text = percent === 0 && share > 0 ? "<1%" : percent === 100 && share < 1 ? ">99%" : `${percent}%`;
  const cell = add(line, "td", `number share ${className}`, text);
  cell.style.setProperty("--share", `${share * 100}%`);
  return cell;
}

// Fills a list with so many cards at a time, and offers the rest with a button.
function showCards(list, button, items, atOnce, addCard) {
  list.replaceChildren();
  button.onclick = () => {
    items.slice(list.children.length, list.children.length + atOnce).forEach((item) => addCard(list, item));
    button.hidden = list.children.length === items.length;
    button.textContent = `Show more (${items.length - list.children.length} to go)`;
  };
  button.onclick();
}
