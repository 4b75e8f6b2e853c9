// A failed check as an error, from the words in which the device reported it.

const HIGHEST_CODE = 0xffffffff;
const RADIXES = { b: 2, o: 8, x: 16, X: 16 };

/** The first word names a line. Its record holds one bit in each word: the numbers, then which check. */
function failureOf(words, sites) {
  const { start, rank, value_bits, tie_bits } = sites[HIGHEST_CODE - words[0]].record;
  const data = new Uint32Array(value_bits / 32 + 1);
  for (let bit = 0; bit < value_bits + tie_bits; bit++) data[bit >> 5] |= (words[start + 1 + bit] & 1) << bit;
  const { texts, fields, record, ...details } = sites[rank + data.at(-1)];
  const shown = fields.map(({ type, spec }, at) => shownNumber(numberOf(data[at], type), type, spec) + texts[at + 1]);
  return new PlanError({ ...details, message: texts[0] + shown.join("") });
}

/** A page keeps a format's radix and its fixed or exponential precision, but pads nothing. */
function shownNumber(number, type, spec) {
  if (type === "bool") return number ? "True" : "False";
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "nan" : number > 0 ? "inf" : "-inf";
  const [, digits = 6, kind] = spec.match(/(?:\.(\d+))?([a-zA-Z%]?)$/);
  if (kind === "f") return number.toFixed(Math.min(digits, 100));
  if (kind === "e") return number.toExponential(Math.min(digits, 100));
  if (type !== "float32") return number.toString(RADIXES[kind]);
  return Number.isInteger(number) ? number.toFixed(1) : String(number);
}
