// The panel under the picture: why the chosen block ends where it does, and its nodes.

const LISTED = 6;

function showDetails(block, marked, pick) {
  const heading = element("div", `heading ${block.colour}`, element("h3", "", titleOf(block)));
  heading.append(element("span", "hint", factsOf(block)));
  const why = element("div", "why", ...(block.isGap ? whyRefused(block) : whyItEnds(block, pick)));
  const [last, lastOf] = block.isGap ? ["Reason", reasonOf] : ["Module", (node) => code(sourceOf(node))];
  const cellsOf = (node) => [code(opOf(node)), code(nameOf(node)), lastOf(node)];
  const table = pagedTable(["Op", "Node", last], block.members, cellsOf, marked);
  byId("details").replaceChildren(heading, why, table);
  const row = table.querySelector(".marked");
  if (row) table.firstChild.scrollTop = row.offsetTop - table.firstChild.clientHeight / 2;
}

function whyRefused(gap) {
  const reasons = tally(gap.members, reasonOf);
  const items = reasons.slice(0, LISTED).map(([reason, count]) => {
    return element("li", gap.colour, element("span", "", reason), element("span", "hint", counted(count, "node")));
  });
  return [
    element("h4", "", "Why no backend has these"),
    element("ul", "steps", ...items),
    reasons.length > LISTED && element("p", "hint", `and ${counted(reasons.length - LISTED, "more reason")}`),
  ];
}

function whyItEnds(block, pick) {
  const title = element("h4", "", "Why it ends here");
  const say = (text) => element("p", "hint", text);
  const backend = lanes[block.lane].name;
  const [next, successor] = [blocks[block.index + 1], blocks[block.successor]];
  if (!next) return [title, say("Nothing runs after it.")];
  if (!successor) {
    const then = next.isGap ? "the fallback" : lanes[next.lane].name;
    return [title, say(`It is the last partition on ${backend}. What follows runs on ${then}.`)];
  }
  if (!block.path.length) {
    return [title, say(`No single path keeps it from partition ${successor.partition}; the plan's order does.`)];
  }
  const steps = (path) => path.map((node) => pathStep(node, block, pick));
  const skipped = block.path.length - LISTED;
  const elision = element("li", "hint", counted(skipped, "more node"));
  const [start, end] = [block.path.slice(0, LISTED - 2), block.path.slice(-2)];
  const items = skipped > 1 ? [...steps(start), elision, ...steps(end)] : steps(block.path);
  const sentence = `It can't join partition ${successor.partition}: this path leaves ${backend}.`;
  return [title, say(sentence), element("ol", "steps path", ...items)];
}

function pathStep(node, from, pick) {
  const block = blockOf[node];
  const where = block.isGap ? reasonOf(node) : `partition ${block.partition}`;
  const lane = block.isGap || block.lane === from.lane ? "" : ` on ${lanes[block.lane].name}`;
  const line = element("span", "", element("b", "", opOf(node)), element("span", "hint", ` ${where}${lane}`));
  return element("li", block.colour, line, button("link", nameOf(node), () => pick(block, node)));
}
