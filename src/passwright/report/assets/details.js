// The panel under the picture: why the chosen block ends where it does, and its nodes.

const LISTED = 6;

function showDetails(block, marked, pick) {
  const heading = element("div", `heading ${block.colour}`, element("h3", "", titleOf(block)));
  heading.append(element("span", "hint", factsOf(block)));
  const why = element("div", "why", ...(block.isGap ? whyRefused(block) : whyItEnds(block, pick)));
  why.tabIndex = 0;
  if (!block.isGap) {
    const [entering, leaving] = [block.bytes_in, block.bytes_out].map(byteSize);
    why.append(element("p", "hint", `In one run, ${entering} of tensors enter it and ${leaving} leave it.`));
  }
  const [last, lastOf] = block.isGap ? ["Reason", reasonOf] : ["Module", (node) => code(sourceOf(node))];
  const cellsOf = (node) => [code(opOf(node)), code(nameOf(node)), lastOf(node)];
  const table = pagedTable(["Op", "Node", last], block.members, cellsOf, marked);
  byId("details").replaceChildren(heading, why, table);
  scrollToMarked(table);
}

function whyRefused(gap) {
  return [element("h4", "", "Why no backend has these"), ...reasonList(gap)];
}

/** The reasons that the backends of higher priority gave for a block's nodes. */
function reasonList(block) {
  const reasons = tally(block.members.filter(reasonOf), reasonOf);
  const items = reasons.slice(0, LISTED).map(([reason, count]) => {
    return element("li", block.colour, element("span", "", reason), element("span", "hint", counted(count, "node")));
  });
  return [
    items.length && element("ul", "steps", ...items),
    reasons.length > LISTED && element("p", "hint", `and ${counted(reasons.length - LISTED, "more reason")}`),
  ];
}

/** The nodes that read a block's results are what ends it. The block that runs next may have nothing to do with it. */
function whyNextIsElsewhere(block, next, say) {
  const own = lanes[block.lane].name;
  const readers = block.readers.length ? block.readers : next.members;
  const refused = readers.filter((node) => blockOf[node].isGap || `; ${reasonOf(node)}`.includes(`; ${own}: `));
  const placeOf = (node) => (blockOf[node].isGap ? "the fallback" : lanes[blockOf[node].lane].name);
  const follows = (members) => `What follows runs on ${[...new Set(members.map(placeOf))].join(" and ")}`;
  if (refused.length) return [say(`${follows(refused)}:`), ...reasonList({ ...blockOf[refused[0]], members: refused })];
  return [say(`${follows(readers)}, ${aim ? `to minimise ${aim}` : "which takes it and comes first"}.`)];
}

function whyItEnds(block, pick) {
  const title = element("h4", "", "Why it ends here");
  const say = (text) => element("p", "hint", text);
  const backend = lanes[block.lane].name;
  const [next, successor] = [blocks[block.index + 1], blocks[block.successor]];
  if (!next) return [title, say("Nothing runs after it.")];
  const elsewhere = whyNextIsElsewhere(block, next, say);
  if (!successor) return [title, say(`It is the last partition on ${backend}.`), ...elsewhere];
  if (!block.path.length) return [title, ...elsewhere];
  const steps = (path) => path.map((node) => pathStep(node, block, pick));
  const skipped = block.path.length - LISTED;
  const elision = element("li", "hint", counted(skipped, "more node"));
  const [start, end] = [block.path.slice(0, LISTED - 2), block.path.slice(-2)];
  const items = skipped > 1 ? [...steps(start), elision, ...steps(end)] : steps(block.path);
  const shown = skipped > 1 ? [...start, ...end] : block.path;
  const showsReason = block.readers.every((node) => blockOf[node].isGap && shown.includes(node));
  const sentence = `It can't join partition ${successor.partition}: this path leaves ${backend}.`;
  return [title, ...(showsReason ? [] : elsewhere), say(sentence), element("ol", "steps path", ...items)];
}

function pathStep(node, from, pick) {
  const block = blockOf[node];
  const where = block.isGap ? reasonOf(node) : `partition ${block.partition}`;
  const lane = block.isGap || block.lane === from.lane ? "" : ` on ${lanes[block.lane].name}`;
  const line = element("span", "", element("b", "", opOf(node)), element("span", "hint", ` ${where}${lane}`));
  return element("li", block.colour, line, button("link", nameOf(node), () => pick(block, node)));
}
