// Arguments and results. Each has a form: a number, array, count, canvas or constant, or a list or record.

const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int32: Int32Array,
  uint32: Uint32Array,
  float32: Float32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  float64: Float64Array,
};
const RANGES = { bool: [0, 1], uint8: [0, 255], int32: [-(2 ** 31), 2 ** 31 - 1], uint32: [0, 2 ** 32 - 1] };

function partOf(form, key, path) {
  const parts = form.fields ?? form.items?.map((item, at) => [String(at), item]) ?? [];
  const found = parts.find(([name]) => name === String(key));
  if (found) return found[1];
  const known = parts.map(([name]) => name).join(", ") || "none";
  const missing = path ? `\`${path}\` has no part` : "there is no input";
  throw new TypeError(`${missing} called \`${key}\`; there are: ${known}`);
}

function requireFit(value, type, path) {
  if (typeof value !== "number" && typeof value !== "boolean") {
    throw new TypeError(`\`${path}\` takes ${type}, but got a ${typeof value}`);
  }
  const [least, most] = RANGES[type] ?? [];
  if (most && !(Number.isInteger(+value) && least <= value && value <= most)) {
    throw new RangeError(`\`${path}\` takes ${type}, which cannot hold ${value}`);
  }
}

const wordArray = (type) => (type === "bool" ? Uint32Array : ARRAYS[type]);
const numberOf = (word, type) =>
  type === "bool" ? word !== 0 : new ARRAYS[type](Uint32Array.of(word).buffer)[0];

/** Adds `{ at, word }` for each number, and `{ memory, bytes }` for each array. */
function collectChanges(form, value, path, built, changes) {
  if (form.kind === "number") {
    requireFit(value, form.type, path);
    const [word] = new Uint32Array(wordArray(form.type).of(value).buffer);
    if (form.fixed && word !== built[form.at]) {
      const only = numberOf(built[form.at], form.type);
      throw new RangeError(
        `the plan was recorded for \`${path}\` = ${only}; build it again for another value`,
      );
    }
    changes.push({ at: form.at, word });
  } else if (form.kind === "array") {
    const array = arrayFor(form, value, path);
    const row = form.length / form.shape[0];
    if (form.count ? array.length > form.length || array.length % row : array.length !== form.length) {
      const wanted = `${form.count ? "whole rows, and at most " : ""}${form.length} values`;
      throw new RangeError(
        `\`${path}\` has the shape (${form.shape.join(", ")}) and takes ${wanted}, but got ${array.length}`,
      );
    }
    const bytes = new Uint8Array(padded(array.byteLength, 4));
    bytes.set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    changes.push({ memory: form.memory, bytes });
    if (form.count) changes.push({ memory: form.count.memory, bytes: Uint32Array.of(array.length / row) });
  } else if (form.kind === "list" || form.kind === "record") {
    if (
      typeof value !== "object" ||
      value === null ||
      (form.items && "length" in value && value.length !== form.items.length)
    ) {
      const wanted = form.items ? `a list of ${form.items.length}` : "an object";
      throw new TypeError(
        `${path ? `\`${path}\` takes` : "inputs are given as"} ${wanted}, but got ${value}`,
      );
    }
    for (const [key, part] of Object.entries(value)) {
      collectChanges(partOf(form, key, path), part, path ? `${path}.${key}` : key, built, changes);
    }
  } else if (form.kind !== "constant" || value !== form.value) {
    const why =
      form.kind === "constant"
        ? "it is compiled in. Annotate the parameter, as in `dt: f32`"
        : `it is a ${form.kind}`;
    throw new TypeError(`\`${path}\` cannot be set: ${why}`);
  }
}

function arrayFor({ type }, value, path) {
  const kind = ARRAYS[type];
  if (value instanceof kind && type !== "bool") return value;
  if (!Array.isArray(value) && !(value instanceof kind)) {
    throw new TypeError(
      `\`${path}\` takes a ${kind.name} or an Array, but got ${value?.constructor?.name ?? value}`,
    );
  }
  const flat = Array.isArray(value) ? value.flat(Infinity) : value;
  if (!kind.name.startsWith("Big")) flat.forEach((each) => requireFit(each, type, path));
  return kind.from(flat);
}

/** Encodes the copies that a form needs, and gives a function that awaits its value. */
function beginReading(form, encoding, machine) {
  const inner = (part) => beginReading(part, encoding, machine);
  const memory = machine.memories[form.memory];
  switch (form.kind) {
    case "number": {
      const word = form.on_device ? encoding.word(machine.scalars, form.at) : () => machine.numbers[form.at];
      return async () => numberOf(await word(), form.type);
    }
    case "count": {
      const word = encoding.word(memory, 0);
      return async () => Math.min(await word(), form.maximum);
    }
    case "array": {
      const kind = ARRAYS[form.type],
        count = form.count && inner(form.count);
      const bytes = encoding.bytes(memory, form.length * kind.BYTES_PER_ELEMENT);
      return async () => {
        const all = new kind(await bytes(), 0, form.length);
        return count && form.length ? all.slice(0, (await count()) * (form.length / form.shape[0])) : all;
      };
    }
    case "canvas":
      return encoding.pixels(memory);
    case "list": {
      const items = form.items.map(inner);
      return () => Promise.all(items.map((item) => item()));
    }
    case "record": {
      const values = inner({ kind: "list", items: form.fields.map(([, field]) => field) });
      return async () => Object.fromEntries((await values()).map((value, at) => [form.fields[at][0], value]));
    }
    default:
      return () => form.value;
  }
}
