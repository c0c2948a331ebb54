// The plan, as page.py wrote it. A node is a number; a block is a partition or a gap.

const { lanes, blocks, nodes, texts, aim } = JSON.parse(byId("data").textContent);

const nameOf = (node) => nodes.name[node];
const opOf = (node) => texts[nodes.op[node]];
const sourceOf = (node) => texts[nodes.source[node]];
const reasonOf = (node) => texts[nodes.reason[node]];

const totalWork = sum(nodes.work) || 1;
const blockOf = new Array(nodes.name.length);
blocks.forEach((block, index) => {
  block.index = index;
  block.isGap = block.partition === null;
  block.colour = lanes[block.lane].colour;
  for (const node of block.members) blockOf[node] = block;
});

function titleOf(block) {
  if (!block.isGap) return `Partition ${block.partition} on ${lanes[block.lane].name}`;
  if (block.index > 0) return `Gap after partition ${blocks[block.index - 1].partition}`;
  return blocks.length > 1 ? "Gap before partition 0" : "The fallback";
}

function factsOf(block) {
  const facts = [counted(block.members.length, "node"), `${percent(block.work / totalWork)} of work`];
  if (!block.isGap) facts.push(`${byteSize(block.bytes_in)} in`, `${byteSize(block.bytes_out)} out`);
  return facts.join(" · ");
}

/** The nodes' totals by key, the largest first. */
function tally(members, keyOf, weightOf = () => 1) {
  const totals = new Map();
  for (const node of members) totals.set(keyOf(node), (totals.get(keyOf(node)) ?? 0) + weightOf(node));
  return [...totals].sort((a, b) => b[1] - a[1]);
}
