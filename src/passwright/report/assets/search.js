// Finding nodes. Every word must occur in the name, the op or the module; "op:Add" asks for exactly that op,
// "partition 7" for that one's nodes, and a node's whole name for that node alone.

const EXACT_OP = "op:";
let lowered;

function findNodes(query) {
  lowered ??= { names: nodes.name.map((name) => name.toLowerCase()), texts: texts.map((text) => text.toLowerCase()) };
  const asked = query.toLowerCase();
  const number = /^(?:partition\s*|#)(\d+)$/.exec(asked)?.[1];
  if (number) return blocks.find((block) => block.partition === Number(number))?.members ?? [];
  const named = nodes.name.includes(query) ? nodes.name.indexOf(query) : lowered.names.indexOf(asked);
  if (named >= 0) return [named];
  const exact = asked.startsWith(EXACT_OP) ? asked.slice(EXACT_OP.length).trim() : null;
  const words = asked.split(/\s+/);
  const matches = (node) => {
    const [op, source] = [lowered.texts[nodes.op[node]], lowered.texts[nodes.source[node]]];
    if (exact !== null) return op === exact;
    return words.every((word) => op.includes(word) || source.includes(word) || lowered.names[node].includes(word));
  };
  return blocks.flatMap((block) => block.members.filter(matches));
}

/** List the nodes found, and return the blocks that hold them. */
function showMatches(found, pick) {
  const holders = new Set(found.map((node) => blockOf[node]));
  const gaps = [...holders].filter((block) => block.isGap).length;
  const places = [[holders.size - gaps, "partition"], [gaps, "gap"]].filter(([count]) => count);
  const where = places.map(([count, noun]) => counted(count, noun)).join(" and ");
  const cellsOf = (node) => [
    code(opOf(node)),
    button("link", nameOf(node), () => pick(blockOf[node], node)),
    code(sourceOf(node)),
    element("span", `place ${blockOf[node].colour}`, titleOf(blockOf[node])),
  ];
  byId("found").textContent = found.length ? `${counted(found.length, "node")} in ${where}` : "No node matches.";
  byId("matches").replaceChildren(found.length ? pagedTable(["Op", "Node", "Module", "Place"], found, cellsOf) : "");
  return holders;
}
