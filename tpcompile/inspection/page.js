const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const [main, sheet, details, field, found] = ["main", "aside", "#details", "#search", "#found"].map(name => all(name)[0]);
const nodes = all(".node"), sideButtons = all("#sides button");
const words = node => node.querySelector("title").textContent;
const sideOf = node => node.closest(".sides > div");

// A narrow window has room for one of the two graphs.
function showSide(side) {
  main.dataset.side = side;
  sideButtons.forEach((button, at) => button.setAttribute("aria-pressed", at === Number(side)));
}

// What is in a section stands for its like in every block that is folded into it.
function inEachBlock(element, text) {
  const repeats = JSON.parse(element.closest(".block")?.dataset.repeats ?? "[]");
  return repeats.map(title => text.replaceAll(repeats[0], () => title));
}

function light(node, text) {
  const lit = node ? all(`.node[data-row="${node.dataset.row}"]`, node.closest(".block")) : [];
  for (const other of nodes) other.classList.toggle("lit", lit.includes(other));
  sheet.hidden = !node;
  if (!node) return;
  const counterpart = lit.findLast(other => sideOf(other) !== sideOf(node));
  const there = counterpart && `${sideOf(counterpart).firstChild.textContent}: ${words(counterpart).split("\n")[1]}`;
  details.textContent = [text ?? words(node), there].filter(Boolean).join("\n");
  sheet.scrollTop = 0;
}

// Everything that has text can be a hit. `folded` are the texts of the other blocks and parameters that it stands for.
const entries = all("h1, h2, p, tr, summary, .stage, .tick, .peak, .node", main).map(element => {
  const isBox = element.matches(".node"), parts = all("th, td, text", element);
  const shown = parts.length ? parts : [element.matches(".stage") ? element.firstChild : element];
  const text = shown.map(part => part.textContent).join(" "), full = isBox ? words(element) : text;
  const folded = element.dataset.names?.split("\n") ?? inEachBlock(element, full);
  return { element, isBox, own: [full, text], folded };
});
let hits = [], current = -1;

// A number matches whole, so `layers.3` is not `layers.31`. A space matches any separator, so `layer 3` is `layers.3`.
function patternOf(query) {
  const body = query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "(?:s(?=\\.\\d))?[\\s._·-]+");
  return new RegExp((/^\d/.test(query) ? "(?<!\\d)" : "") + body + (/\d$/.test(query) ? "(?!\\d)" : ""), "i");
}

function search() {
  const query = field.value.trim(), pattern = patternOf(query), matches = text => pattern.test(text);
  const isNumber = /^[\d.]+$/.test(query); // which alone names no block
  hits = [];
  current = -1;
  for (const { element, isBox, own, folded } of entries) {
    const text = !query ? undefined : own.some(matches) ? own[0] : isNumber ? undefined : folded.find(matches);
    if (text !== undefined) hits.push({ element, isBox, text });
    element.classList.remove("current");
    element.classList.toggle("hit", text !== undefined);
    element.classList.toggle("faded", Boolean(query) && text === undefined && (isBox || "names" in element.dataset));
  }
  for (const { element } of hits) element.closest("details")?.setAttribute("open", "");
  for (const button of all(".bar button")) button.disabled = !hits.length;
  found.textContent = query ? `${hits.length} found` : "";
  light(null);
  if (hits.length) reveal(hits[0]);
}

function reveal({ element, isBox }) {
  element.closest("details")?.setAttribute("open", "");
  if (sideOf(element)) showSide(sideOf(element).dataset.side);
  // Cards have no row of headers.
  (element.getClientRects().length ? element : element.parentElement).scrollIntoView({ block: isBox ? "start" : "center" });
}

function step(by) {
  if (!hits.length) return;
  hits[current]?.element.classList.remove("current");
  current = current < 0 && by < 0 ? hits.length - 1 : (current + by + hits.length) % hits.length;
  const hit = hits[current];
  hit.element.classList.add("current");
  found.textContent = `${current + 1} of ${hits.length}`;
  light(hit.isBox ? hit.element : null, hit.text);
  reveal(hit);
}

// A box that is chosen must not end up under its own details.
function choose(node) {
  light(node);
  const covered = node.getBoundingClientRect().bottom + 8 - sheet.getBoundingClientRect().top;
  if (covered > 0) scrollBy(0, covered);
}

for (const node of nodes) {
  node.addEventListener("click", () => choose(node));
  node.addEventListener("keydown", event => {
    const by = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, Enter: 0, " ": 0 }[event.key];
    if (by === undefined) return;
    event.preventDefault();
    const boxes = all(".node", node.parentNode), next = boxes[boxes.indexOf(node) + by] ?? node;
    for (const box of boxes) box.tabIndex = box === next ? 0 : -1;
    next.focus();
    if (!by || !sheet.hidden) choose(next);
  });
}
field.addEventListener("input", search);
field.addEventListener("keydown", event => event.key === "Enter" && step(event.shiftKey ? -1 : 1));
document.addEventListener("keydown", event => event.key === "Escape" && light(null));
all("#previous")[0].addEventListener("click", () => step(-1));
all("#next")[0].addEventListener("click", () => step(1));
all("#close")[0].addEventListener("click", () => light(null));
sideButtons.forEach((button, side) => button.addEventListener("click", () => {
  showSide(side);
  const counterpart = all(`.sides > [data-side="${side}"] .node.lit`).at(-1);
  counterpart?.scrollIntoView({ block: "start" });
  if (counterpart) choose(counterpart);
}));
