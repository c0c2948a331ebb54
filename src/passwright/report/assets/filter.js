// The search of a diagnosis: it leaves the rows of the nodes that match, and says how many others do.

const searchBox = byId("search");
const allNodes = JSON.parse(byId("data").textContent).map((node) => node.map((text) => text.toLowerCase()));
const modules = new Map(allNodes.map(([name, , source]) => [name, source]));
const rows = [...document.querySelectorAll(".listing [data-type]")].map((cell) => ({
  row: cell.parentElement,
  name: cell.dataset.node?.toLowerCase(),
  op: cell.dataset.type.toLowerCase(),
}));

function describe(listed, others) {
  if (!listed && !others) return "No node matches.";
  const rest = `${counted(others, listed ? "other node" : "node")} ${others === 1 ? "matches" : "match"}, with less error than those that are listed.`;
  return [listed && `${counted(listed, "node")} listed.`, others && rest].filter(Boolean).join(" ");
}

function filter() {
  const query = parseQuery(searchBox.value, allNodes.map(([, op]) => op));
  for (const { row, name = "", op } of rows) row.hidden = !fitsQuery(query, name, op, modules.get(name) ?? "");
  const listed = new Set(rows.filter(({ row, name }) => name && !row.hidden).map(({ name }) => name));
  const others = allNodes.filter((node) => fitsQuery(query, ...node) && !listed.has(node[0]));
  const isAsked = searchBox.value.trim() !== "";
  document.body.classList.toggle("filtered", isAsked);
  byId("found").textContent = isAsked ? describe(listed.size, others.length) : "";
}

searchBox.addEventListener("input", filter);
focusOnSlash(searchBox);
