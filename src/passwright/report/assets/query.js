// The search of every page. Each word must occur in a node's name, its op or its module. "op:Add" asks for exactly
// that op, "on:fallback" for a lane, and "reason:..." for the reason that is the rest of the line.

/** `ops` are those of the model in lower case, as a custom one may have a space in its name. */
function parseQuery(text, ops) {
  let [, rest, reason] = /^(.*?)(?:(?:^|\s)reason:(.*))?$/.exec(text.toLowerCase().replace(/\b(op|on):\s+/g, "$1:"));
  const spaced = ops.find((op) => op.includes(" ") && rest.includes(`op:${op}`));
  if (spaced) rest = rest.replace(`op:${spaced}`, "");
  const words = rest.split(/\s+/).filter(Boolean);
  const valueOf = (key) => words.find((word) => word.startsWith(key))?.slice(key.length);
  return { op: spaced ?? valueOf("op:"), lane: valueOf("on:"), reason, words: words.filter((word) => !/^o[pn]:/.test(word)) };
}

/** The texts are in lower case. */
function fitsQuery({ op, words }, name, ownOp, source) {
  const holds = (word) => ownOp.includes(word) || source.includes(word) || name.includes(word);
  return (op === undefined || op === ownOp) && words.every(holds);
}
