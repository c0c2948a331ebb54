// Finding nodes. Every word must occur in the name, the op or the module, and the nodes of an op so named come first.
// A node's whole name finds it alone, and "partition 7" that one's nodes. "op:Add" asks for exactly that op, and
// "op:Add on:fallback reason:..." narrows that down.

let lowered;

const queryFor = ({ op, lane, reason }) => `op:${op}${lane ? ` on:${lane}` : ""}${reason ? ` reason:${reason}` : ""}`;

function findNodes(query) {
  lowered ??= { names: nodes.name.map((name) => name.toLowerCase()), texts: texts.map((text) => text.toLowerCase()) };
  const asked = query.toLowerCase();
  const number = /^(?:partition\s*|#)(\d+)$/.exec(asked)?.[1];
  if (number) return blocks.find((block) => block.partition === Number(number))?.members ?? [];
  const named = nodes.name.includes(query) ? nodes.name.indexOf(query) : lowered.names.indexOf(asked);
  if (named >= 0) return [named];
  const inOrder = blocks.flatMap((block) => block.members);
  const textOf = (column, node) => lowered.texts[column[node]];
  const [, op, lane, reason] = /^op:\s*(.*?)(?: on:(\S+))?(?: reason:(.*))?$/.exec(asked) ?? [];
  if (op !== undefined) {
    const isOnLane = (node) => !lane || lanes[blockOf[node].lane].name.toLowerCase() === lane;
    const hasReason = (node) => !reason || textOf(nodes.reason, node).trim() === reason;
    return inOrder.filter((node) => textOf(nodes.op, node) === op && isOnLane(node) && hasReason(node));
  }
  const words = asked.split(/\s+/);
  const holds = (node, word) =>
    textOf(nodes.op, node).includes(word) || textOf(nodes.source, node).includes(word) || lowered.names[node].includes(word);
  const rank = (node) => (textOf(nodes.op, node) === asked ? 0 : textOf(nodes.op, node).includes(asked) ? 1 : 2);
  return inOrder.filter((node) => words.every((word) => holds(node, word))).sort((a, b) => rank(a) - rank(b));
}

function describeMatches(found) {
  if (!found.length) return "No node matches.";
  const holders = new Set(found.map((node) => blockOf[node]));
  const gaps = [...holders].filter((block) => block.isGap).length;
  const places = [[holders.size - gaps, "partition"], [gaps, "gap"]].filter(([count]) => count);
  return `${counted(found.length, "node")} in ${places.map(([count, noun]) => counted(count, noun)).join(" and ")}`;
}

/** A link to the nodes of the first match's op, if the query names that op and finds others too. */
function narrowingLink(query, found, searchFor) {
  const own = found.filter((node) => opOf(node).toLowerCase() === query.toLowerCase());
  if (!own.length || own.length === found.length) return "";
  const exact = queryFor({ op: opOf(own[0]) });
  return button("link", `${exact} finds only the ${figure(own.length)} of that op`, () => searchFor(exact));
}

function showMatches(found, current, visit) {
  const cellsOf = (node) => {
    const link = button("link", nameOf(node), () => visit(node));
    link.tabIndex = -1; // Enter steps through them, and Tab goes on to the reason
    const place = element("span", `place ${blockOf[node].colour}`, titleOf(blockOf[node]));
    return [code(opOf(node)), link, code(sourceOf(node)), place];
  };
  const table = pagedTable(["Op", "Node", "Module", "Place"], found, cellsOf, current);
  byId("matches").replaceChildren(found.length ? table : "");
  scrollToMarked(table);
}
