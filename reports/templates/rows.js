// Unpacks the rows that packing.rs wrote. Text reaches the page only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
// What to call the two sides and their disagreement: see wording.rs.
const { words } = data;

const DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const DIGIT_VALUES = new Uint8Array(128);
[...DIGITS].forEach((digit, value) => (DIGIT_VALUES[digit.charCodeAt(0)] = value));

function reader(digits) {
  let at = 0;
  const number = () => {
    for (let value = 0, weight = 1; ; weight *= 32) {
      const digit = DIGIT_VALUES[digits.charCodeAt(at++)];
      value += (digit & 31) * weight;
      if (!(digit & 32)) return value;
    }
  };
  const size = () => {
    const code = number();
    return code ? 2 ** ((code - 720) / 24) : null;
  };
  return { number, size, more: () => at < digits.length };
}

// Tokens are numbered from 1; 0 is the lack of one.
const pieces = ["(end)", ...data.pieces];
const tokenIds = [null];
for (const read = reader(data.ids); read.more(); ) tokenIds.push(read.number());

// A token that holds part of a character is spelled as bytes, like <0xE4>. This joins those of
// neighbouring tokens into their characters, and leaves the rest as bytes.
function whole(text) {
  const byte = (digits) => `<0x${digits}>`;
  const following = byte("[89AB][0-9A-F]");
  const leads = ["[CD]", "E", "F"].map((lead, more) => `${byte(`${lead}[0-9A-F]`)}(?:${following}){${more + 1}}`);
  return text.replace(new RegExp(leads.join("|"), "g"), (bytes) => {
    const values = Uint8Array.from(bytes.match(/0x../g), Number);
    const character = new TextDecoder("utf-8", { ignoreBOM: true }).decode(values);
    // Control characters would hide, or reverse the text after them.
    return /[\p{Cc}\p{Bidi_Control}\u2028\u2029\ufffd]/u.test(character) ? bytes : character;
  });
}

function unpackSteps(digits) {
  const steps = [];
  for (const read = reader(digits); read.more(); ) {
    const bits = read.number();
    steps.push({
      nonFinite: bits & 1,
      forbidden: bits & 2,
      fragile: bits & 4,
      ratio: read.size(),
      noise: read.size(),
      regret: read.size(),
      token: read.number(),
      best: read.number(),
      forced: read.number(),
    });
  }
  return steps;
}

// A sampled token's probability, and the probability of all tokens that come before it.
function addDraws(steps, digits = "") {
  const read = reader(digits);
  for (let at = 0; read.more(); at++) {
    const [chance, start] = [read.size(), read.number()];
    if (start) steps[at].draw = { chance: chance ?? 0, start: (start - 1) / 1000 };
  }
  return steps;
}

const rows = data.rows.map((row, index) => ({
  ...row,
  index,
  steps: addDraws(unpackSteps(row.steps), row.draws),
  wrong: row.onset !== null,
  suspects: new Set(row.suspects),
}));

// The device's and the reference's top tokens, or null where the page had no room for them.
function topTokens(row, step) {
  if (row.tops === undefined) return null;
  const read = reader(row.tops);
  const list = () =>
    Array.from({ length: read.number() }, () => ({ token: read.number(), gap: read.number() / 100 }));
  for (let skipped = 0; skipped < 2 * step; skipped++) list();
  return [list(), list()];
}

// How to mark a token: "real" if the fault shows in it, "harmless" if rounding changed it, "open" if
// it differs and nothing says why, and otherwise null.
function flip(row, index) {
  const step = row.steps[index];
  const pastOnset = row.wrong && row.fault !== "text" && index >= row.onset;
  if (row.suspects.has(index) || (step.forbidden && pastOnset)) return "real";
  if (step.regret === null || !row.greedy) return null;
  return pastOnset ? "real" : row.open ? "open" : "harmless";
}

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "path", "rect", "text"].includes(tag);
  const made = isSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) made.setAttribute(name, value);
  }
  made.append(...children.filter((child) => child !== null));
  return made;
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const largest = (values, floor) => values.reduce((a, b) => Math.max(a, b), floor);
const figure = (value) => String(Number(value.toPrecision(2)));
const times = (ratio) => `${ratio < 9.95 ? ratio.toFixed(1) : figure(ratio)}×`;
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const percent = (share) => `${figure(100 * share)}%`;
// Of the faults outside the logits, only a wrong prompt comes with evidence.
const hasWrongPrompt = (row) => row.fault === "text" && Boolean(row.evidence);
const onsetWords = (row) => (hasWrongPrompt(row) ? "wrong prompt" : `${words.wrong} from step ${row.onset} on`);
const quoted = (token) => `“${pieces[token]}”`;
const lastStep = (row) => Math.max(row.steps.length - 1, 0);
const place = (row) => `Batch ${row.batch}, slot ${row.slot}`;

// Round steps at which to label an axis, at least `gap` pixels apart.
function stepTicks(steps, width, gap = 44) {
  let stride = 1;
  while ((stride * width) / steps < gap) stride *= 2;
  return Array.from({ length: Math.ceil(steps / stride) }, (_, index) => index * stride);
}
