const nodes = [...document.querySelectorAll(".node")];
const parameters = [...document.querySelectorAll("#parameters tr")].slice(1);
const words = node => node.querySelector("title").textContent;

function light(node) {
  const block = node.closest(".block");
  for (const other of nodes) other.classList.toggle("lit", other.dataset.row === node.dataset.row && block.contains(other));
  document.getElementById("details").textContent = words(node);
}

// A box stands for its like in every block that is folded into this one.
function hasText(node, query) {
  const repeats = JSON.parse(node.closest(".block").dataset.repeats);
  const text = [words(node), ...[...node.querySelectorAll("text")].map(line => line.textContent)].join("\n");
  return repeats.some(title => text.replaceAll(repeats[0], () => title).toLowerCase().includes(query));
}

function search(query) {
  const folded = query.replace(/(?<![^.])\d+(?![^.])/g, "*");
  const boxes = nodes.filter(node => hasText(node, query));
  const rows = parameters.filter(row => row.cells[0].textContent.toLowerCase().includes(folded));
  const hits = new Set([...boxes, ...rows]);
  for (const each of [...nodes, ...parameters]) each.classList.toggle("faded", !hits.has(each));
  document.getElementById("found").textContent = query ? `${hits.size} found` : "";
  if (!query) return;
  for (const each of hits) each.closest("details").open = true;
  [...hits][0]?.scrollIntoView({ block: "center", inline: "center" });
}

for (const node of nodes) {
  node.addEventListener("click", () => light(node));
  node.addEventListener("keydown", event => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    light(node);
  });
}
document.getElementById("search").addEventListener("input", event => search(event.target.value.trim().toLowerCase()));
