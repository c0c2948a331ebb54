// Finding the nodes of a plan, by a query. Those of an op so named come first.
// A node's whole name finds it alone, and "partition 7" that one's nodes.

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
  const parsed = parseQuery(query, [...new Set(nodes.op)].map((number) => lowered.texts[number]));
  const isOnLane = (node) => !parsed.lane || lanes[blockOf[node].lane].name.toLowerCase() === parsed.lane;
  const hasReason = (node) => !parsed.reason || textOf(nodes.reason, node).trim() === parsed.reason;
  const fits = (node) => fitsQuery(parsed, lowered.names[node], textOf(nodes.op, node), textOf(nodes.source, node));
  const rank = (node) => (textOf(nodes.op, node) === asked ? 0 : textOf(nodes.op, node).includes(asked) ? 1 : 2);
  return inOrder.filter((node) => fits(node) && isOnLane(node) && hasReason(node)).sort((a, b) => rank(a) - rank(b));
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
