// Runs a Treadle plan on the browser's WebGPU. It has no dependencies.
//
//   const plan = await load();
//   const result = await plan.run({ tol: 1e-6 });

const REVISION = 1;
const FORMAT = "rgba8unorm";
const ROW_ALIGNMENT = 256;
const COMMANDS_PER_SUBMISSION = 512;
// Rounds of a loop between two looks at whether it has ended.
const FIRST_CHUNK = 32, LAST_CHUNK = 128;

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int32: Int32Array, uint32: Uint32Array, float32: Float32Array,
  int64: BigInt64Array, uint64: BigUint64Array, float64: Float64Array,
};
const RANGES = { bool: [0, 1], uint8: [0, 255], int32: [-(2 ** 31), 2 ** 31 - 1], uint32: [0, 2 ** 32 - 1] };
// The fragment stage has multiplied its colour by its alpha.
const BLENDS = { alpha: { srcFactor: "one", dstFactor: "one-minus-src-alpha" }, add: { srcFactor: "one", dstFactor: "one" } };
// The device that each <canvas>'s context is configured for.
const SCREENS = new WeakMap();

/** A failure of the program or of the device. `name` is that of Python's exception. */
export class PlanError extends Error {
  constructor({ message, ...details }) {
    super(message);
    Object.assign(this, details);
  }
}

const deviceError = (message) => new PlanError({ name: "DeviceError", message });
const padded = (size, unit) => Math.ceil(size / unit) * unit;

/** Fetches a plan and compiles its shaders. `url` is that of its plan.json, and `device` a GPUDevice to share. */
export async function load({ url = new URL("plan.json", import.meta.url), device } = {}) {
  const ownsDevice = !device;
  device ??= await openDevice();
  url = new URL(url, location.href);
  const [script, contents] = await Promise.all([
    fetched(url).then((response) => response.json()),
    fetched(new URL("plan.bin", url)).then((response) => response.arrayBuffer()),
  ]);
  if (script.revision !== REVISION || script.bytes !== contents.byteLength) {
    throw new Error(`${url}, plan.bin and treadle.js are not from one build; run \`treadle build --web\` again`);
  }
  const machine = new Machine(device, script, contents, ownsDevice);
  await machine.turn(() => machine.prepare());
  return new Plan(machine, script);
}

async function openDevice() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (adapter) return adapter.requestDevice();
  const cause = navigator.gpu ? "This browser's WebGPU found no usable GPU"
    : isSecureContext ? "This browser has no WebGPU"
    : "WebGPU is offered only to pages from https:// or localhost";
  throw deviceError(`${cause}. The plan needs WebGPU, and there is no CPU fallback in a browser.`);
}

async function fetched(url) {
  // A rebuilt page must not meet a file of the build before.
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) throw new Error(`${url} could not be fetched: HTTP ${response.status}`);
  return response;
}

/** Calls take effect in the order in which they are made, awaited or not. */
class Plan {
  #machine;
  #script;

  constructor(machine, script) {
    this.#machine = machine;
    this.#script = script;
    this.name = script.name;
    /** The form of each parameter: its `kind`, and its `type` and `shape` where it has them. */
    this.inputs = Object.fromEntries(structuredClone(script.inputs.fields));
    /** The `width` and `height` of each canvas. */
    this.canvases = machine.canvases.map(({ width, height }) => ({ width, height }));
    this.device = machine.device;
  }

  /** How often the host has looked whether a loop had ended. */
  get peeks() {
    return this.#machine.peeks;
  }

  /** Changes some of the arguments, given by name. If one is wrong it throws, and changes none. */
  set(inputs) {
    const changes = [];
    collectChanges(this.#script.inputs, inputs, "", this.#script.numbers, changes);
    if (changes.length) this.#machine.change(changes);
  }

  /** Runs the plan once, and gives what the program returns. */
  async run(inputs = {}) {
    this.set(inputs);
    return this.#machine.run(this.#script.result);
  }

  /** As `run`, but no result comes back. */
  async step(inputs = {}) {
    this.set(inputs);
    await this.#machine.run({ kind: "constant" });
  }

  /** What an argument holds now. Further keys pick a part of it. */
  async read(...keys) {
    let form = this.#script.inputs;
    keys.forEach((key, at) => (form = partOf(form, key, keys.slice(0, at).join("."))));
    return this.#machine.read(form);
  }

  /** A canvas's RGBA bytes, top row first. */
  async pixels(index = 0) {
    const memory = this.#machine.memories.indexOf(this.#canvas(index));
    return this.#machine.read({ kind: "canvas", memory });
  }

  /** Puts a canvas of the plan on a <canvas> element, which takes its size. */
  async show(element, index = 0) {
    const texture = this.#canvas(index), { device } = this, { width, height } = texture;
    // Chromium may drop a software device that presents, and its pixels are in the host's memory anyway.
    const isSoftware = device.adapterInfo?.isFallbackAdapter;
    const context = element.getContext(isSoftware ? "2d" : "webgpu");
    if (!context) throw new TypeError("this <canvas> already has another kind of context; pass a new one");
    if (element.width !== width || element.height !== height) Object.assign(element, { width, height });
    if (isSoftware) {
      const pixels = await this.pixels(index);
      for (let alpha = 3; alpha < pixels.length; alpha += 4) pixels[alpha] = 255;
      return context.putImageData(new ImageData(pixels, width), 0, 0);
    }
    await this.#machine.turn(() => {
      if (SCREENS.get(context) !== device) {
        const usage = GPUTextureUsage.COPY_DST | GPUTextureUsage.RENDER_ATTACHMENT;
        context.configure({ device, format: FORMAT, usage, alphaMode: "opaque" });
        SCREENS.set(context, device);
      }
      const encoder = device.createCommandEncoder();
      encoder.copyTextureToTexture({ texture }, { texture: context.getCurrentTexture() }, [width, height]);
      device.queue.submit([encoder.finish()]);
    });
  }

  /**
   * Runs and shows the plan at every frame. `before({ frame, seconds })` may give that frame's inputs.
   * Gives `stop()`, and `done`: a promise of the number of frames, which a failure rejects.
   */
  animate(element, { before, frames = Infinity, index = 0 } = {}) {
    this.#canvas(index);
    let isStopped = false;
    const play = async () => {
      let frame = 0, start;
      for (; frame < frames; frame++) {
        const now = await new Promise(requestAnimationFrame);
        if (isStopped) break;
        start ??= now;
        const inputs = (await before?.({ frame, seconds: (now - start) / 1000 })) ?? {};
        this.set(inputs);
        await Promise.all([this.step(), this.show(element, index)]);
      }
      return frame;
    };
    return { stop: () => void (isStopped = true), done: play() };
  }

  /** Brings back the arguments and pixels that the plan was built with. */
  async reset() {
    await this.#machine.turn(() => this.#machine.reset());
  }

  /** Frees the plan's memory, after the calls already made. */
  async destroy() {
    await this.#machine.destroy();
  }

  #canvas(index) {
    const found = this.#machine.canvases[index];
    if (found) return found;
    throw new RangeError(`there is no canvas ${index}: program \`${this.name}\` draws on ${this.canvases.length}`);
  }
}

// Arguments and results. A form is a number, an array, a count, a canvas, a constant, or a list or record of forms.

function partOf(form, key, path) {
  const parts = form.fields ?? form.items?.map((item, at) => [String(at), item]) ?? [];
  const found = parts.find(([name]) => name === String(key));
  if (found) return found[1];
  const known = parts.map(([name]) => name).join(", ") || "none";
  throw new TypeError(`${path ? `\`${path}\` has no part` : "there is no input"} called \`${key}\`; there are: ${known}`);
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
const numberOf = (word, type) => (type === "bool" ? word !== 0 : new ARRAYS[type](Uint32Array.of(word).buffer)[0]);

/** Adds `{ at, word }` for each number, and `{ memory, bytes }` for each array. */
function collectChanges(form, value, path, built, changes) {
  if (form.kind === "number") {
    requireFit(value, form.type, path);
    const [word] = new Uint32Array(wordArray(form.type).of(value).buffer);
    if (form.fixed && word !== built[form.at]) {
      const only = numberOf(built[form.at], form.type);
      throw new RangeError(`the plan was recorded for \`${path}\` = ${only}; build it again for another value`);
    }
    changes.push({ at: form.at, word });
  } else if (form.kind === "array") {
    const array = arrayFor(form, value, path);
    const row = form.length / form.shape[0];
    if (form.count ? array.length > form.length || array.length % row : array.length !== form.length) {
      const wanted = `${form.count ? "whole rows, and at most " : ""}${form.length} values`;
      throw new RangeError(`\`${path}\` has the shape (${form.shape.join(", ")}) and takes ${wanted}, but got ${array.length}`);
    }
    const bytes = new Uint8Array(padded(array.byteLength, 4));
    bytes.set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    changes.push({ memory: form.memory, bytes });
    if (form.count) changes.push({ memory: form.count.memory, bytes: Uint32Array.of(array.length / row) });
  } else if (form.kind === "list" || form.kind === "record") {
    if (typeof value !== "object" || value === null || (form.items && "length" in value && value.length !== form.items.length)) {
      const wanted = form.items ? `a list of ${form.items.length}` : "an object";
      throw new TypeError(`${path ? `\`${path}\` takes` : "inputs are given as"} ${wanted}, but got ${value}`);
    }
    for (const [key, part] of Object.entries(value)) {
      collectChanges(partOf(form, key, path), part, path ? `${path}.${key}` : key, built, changes);
    }
  } else {
    const why = form.kind === "constant" ? "it is compiled in. Annotate the parameter, as in `dt: f32`" : `it is a ${form.kind}`;
    throw new TypeError(`\`${path}\` cannot be set: ${why}`);
  }
}

function arrayFor({ type }, value, path) {
  const kind = ARRAYS[type];
  if (value instanceof kind && type !== "bool") return value;
  if (!Array.isArray(value) && !(value instanceof kind)) {
    throw new TypeError(`\`${path}\` takes a ${kind.name} or an Array, but got ${value?.constructor?.name ?? value}`);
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
      const kind = ARRAYS[form.type], count = form.count && inner(form.count);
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

/** A plan's memory and pipelines on one device. */
class Machine {
  #script;
  #contents;
  #ownsDevice;
  #last = Promise.resolve();
  #broken = null;
  #uniforms = [];
  #pipelines = new Map();
  #commands;
  peeks = 0;

  constructor(device, script, contents, ownsDevice) {
    this.device = device;
    this.#script = script;
    this.#contents = contents;
    this.#ownsDevice = ownsDevice;
    device.lost.then(({ message }) => (this.#broken ??= deviceError(`The device was lost; load the plan again. ${message}`)));
  }

  /** Does some work after all that came before, and throws whatever the device reports meanwhile. */
  turn(work) {
    const result = this.#last.then(async () => {
      if (this.#broken) throw this.#broken;
      const { device } = this;
      device.pushErrorScope("validation");
      device.pushErrorScope("out-of-memory");
      const [outcome] = await Promise.allSettled([(async () => work())()]);
      const [noRoom, invalid] = await Promise.all([device.popErrorScope(), device.popErrorScope()]);
      if (noRoom) throw new PlanError({ name: "MemoryError", message: noRoom.message });
      if (invalid) throw deviceError(invalid.message);
      if (outcome.status === "rejected") throw this.#broken ?? outcome.reason;
      return outcome.value;
    });
    this.#last = result.catch(() => {});
    return result;
  }

  async prepare() {
    const { device } = this, script = this.#script, B = GPUBufferUsage, T = GPUTextureUsage;
    this.memories = script.memories.map(({ bytes, width, height }) =>
      width
        ? device.createTexture({ size: [width, height], format: FORMAT, usage: T.RENDER_ATTACHMENT | T.COPY_SRC | T.COPY_DST })
        : device.createBuffer({ size: bytes, usage: B.STORAGE | B.COPY_SRC | B.COPY_DST | B.INDEX | B.INDIRECT }));
    this.canvases = this.memories.filter((memory) => memory.width);
    this.scalars = this.memories[script.scalars];
    this.reset();
    this.#commands = await this.#prepared(script.commands);
  }

  reset() {
    const { queue } = this.device, encoder = this.device.createCommandEncoder();
    this.numbers = Uint32Array.from(this.#script.numbers);
    this.#script.memories.forEach(({ words, repeated, start, width, height }, at) => {
      const memory = this.memories[at];
      if (!words && !width) return encoder.clearBuffer(memory);
      const data = start === undefined
        ? new Uint32Array(words ?? width * height).fill(repeated ?? 0)
        : new Uint32Array(this.#contents, start, words);
      if (width) queue.writeTexture({ texture: memory }, data, { bytesPerRow: 4 * width }, [width, height]);
      else queue.writeBuffer(memory, 0, data);
    });
    queue.submit([encoder.finish()]);
  }

  /** Nothing here can fail but a lost device, which the next call reports. */
  change(changes) {
    this.#last = this.#last.then(() => {
      for (const { at, word, memory, bytes } of this.#broken ? [] : changes) {
        if (bytes) this.device.queue.writeBuffer(this.memories[memory], 0, bytes);
        else this.numbers[at] = word;
      }
    });
  }

  read(form) {
    return this.turn(() => new Encoding(this).finish(form));
  }

  run(form) {
    return this.turn(async () => {
      for (const { buffer, words } of this.#uniforms) {
        const data = Uint32Array.from(words, (word) => (typeof word === "number" ? word : this.numbers[word.input] ?? 0));
        this.device.queue.writeBuffer(buffer, 0, data);
      }
      const encoding = new Encoding(this);
      encoding.outside().clearBuffer(this.scalars, 0, 4);
      await encoding.encode(this.#commands);
      return encoding.finish(form);
    });
  }

  destroy() {
    return (this.#last = this.#last.then(() => {
      this.#broken = new TypeError(`the plan of \`${this.#script.name}\` has been destroyed; load it again`);
      for (const each of [...this.memories, ...this.#uniforms.map(({ buffer }) => buffer)]) each.destroy();
      if (this.#ownsDevice) this.device.destroy();
    }));
  }

  /** The commands, with the device's objects in place of their numbers. */
  #prepared(commands, block) {
    return Promise.all(commands.map(async (command) => {
      const made = { ...command, errors: this.#script.errors[command.errors] };
      made.block = command.uniforms ? this.#block(command.uniforms) : block;
      for (const key of ["canvas", "indices", "arguments"]) made[key] = this.memories[command[key]];
      if (command.kind === "dispatch") made.arguments = this.memories[this.#script.arguments];
      if (command.body) made.body = await this.#prepared(command.body, made.block);
      else if (command.kind !== "clear") Object.assign(made, await this.#bound(command, made.block));
      return made;
    }));
  }

  #block(words) {
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const buffer = this.device.createBuffer({ size: padded(4 * words.length, 16), usage });
    this.#uniforms.push({ buffer, words });
    return buffer;
  }

  async #bound(command, block) {
    const names = command.compute ? ["compute"] : ["vertex", "fragment"];
    const key = JSON.stringify([command.blend, names.map((name) => command[name].shader)]);
    if (!this.#pipelines.has(key)) this.#pipelines.set(key, this.#pipeline(command, names));
    const { pipeline, layout } = await this.#pipelines.get(key);
    const buffers = [block, ...names.flatMap((name) => command[name].bindings.map(([memory]) => this.memories[memory]))];
    const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
    return { pipeline, group: this.device.createBindGroup({ layout, entries }) };
  }

  async #pipeline(command, names) {
    const { device } = this, stages = {}, kinds = [{ visibility: 0, buffer: { type: "uniform" } }];
    for (const name of names) {
      const visibility = GPUShaderStage[name.toUpperCase()];
      stages[name] = { module: device.createShaderModule({ code: this.#script.shaders[command[name].shader] }) };
      kinds[0].visibility |= visibility;
      for (const [, writes] of command[name].bindings) {
        kinds.push({ visibility, buffer: { type: writes ? "storage" : "read-only-storage" } });
      }
    }
    const layout = device.createBindGroupLayout({ entries: kinds.map((kind, binding) => ({ binding, ...kind })) });
    const descriptor = { layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }), ...stages };
    if (stages.compute) return { layout, pipeline: await device.createComputePipelineAsync(descriptor) };
    const blend = BLENDS[command.blend];
    stages.fragment.targets = [{ format: FORMAT, blend: blend && { color: blend, alpha: blend } }];
    return { layout, pipeline: await device.createRenderPipelineAsync(descriptor) };
  }
}

/** The commands of one run or read, over as many submissions as they take. */
class Encoding {
  #machine;
  #device;
  #encoder = null;
  #pass = null;
  #encoded = 0;
  #earlier = null;
  #unsent = [];
  #words = null;
  #faults = [];

  constructor(machine) {
    this.#machine = machine;
    this.#device = machine.device;
  }

  /** The command encoder, with no pass open. */
  outside() {
    this.#pass?.end();
    this.#pass = null;
    return (this.#encoder ??= this.#device.createCommandEncoder());
  }

  #submit() {
    this.#device.queue.submit([this.outside().finish()]);
    for (const map of this.#unsent.splice(0)) map();
    this.#encoder = this.#words = null;
    this.#encoded = 0;
  }

  /** A buffer to copy to, and a function that awaits its bytes once it has been submitted. */
  #staging(size) {
    const buffer = this.#device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    let copied;
    this.#unsent.push(() => {
      copied = buffer.mapAsync(GPUMapMode.READ).then(() => buffer.getMappedRange().slice(0)).finally(() => buffer.destroy());
      // A look that nobody waits for any more may fail unseen.
      copied.catch(() => {});
    });
    return [buffer, () => copied];
  }

  word(source, at) {
    if (!this.#words || this.#words.used === 256) this.#words = { used: 0, staging: this.#staging(4 * 256) };
    const [buffer, bytes] = this.#words.staging, place = this.#words.used++;
    this.outside().copyBufferToBuffer(source, 4 * at, buffer, 4 * place, 4);
    return async () => new Uint32Array(await bytes())[place];
  }

  bytes(source, size) {
    const [buffer, bytes] = this.#staging(padded(size, 4));
    this.outside().copyBufferToBuffer(source, 0, buffer, 0, buffer.size);
    return bytes;
  }

  pixels(texture) {
    const { width, height } = texture, bytesPerRow = padded(4 * width, ROW_ALIGNMENT);
    const [buffer, bytes] = this.#staging(bytesPerRow * height);
    this.outside().copyTextureToBuffer({ texture }, { buffer, bytesPerRow }, [width, height]);
    return async () => {
      const rows = await bytes(), pixels = new Uint8ClampedArray(4 * width * height);
      for (let row = 0; row < height; row++) pixels.set(new Uint8Array(rows, row * bytesPerRow, 4 * width), 4 * width * row);
      return pixels;
    };
  }

  /** Gives the value of a form, or throws the earliest failure. */
  async finish(form) {
    const value = beginReading(form, this, this.#machine);
    const done = this.word(this.#machine.scalars, 0);
    this.#submit();
    for (const [word, errors] of (await done()) ? this.#faults : []) {
      const code = await word();
      if (code) throw new PlanError(errors[0xffffffff - code]);
    }
    return value();
  }

  async encode(commands) {
    for (const command of commands) {
      if (command.kind === "dispatch") this.#dispatch(command);
      else if (command.kind === "launch") await this.encode(command.body);
      else if (command.kind === "repeat") await this.#repeat(command);
      else if (command.kind === "draw") this.#draw(command);
      else this.#render(command.canvas, { loadOp: "clear", clearValue: command.levels.map((level) => level / 255) }).end();
      this.#encoded++;
      if (command.errors) this.#faults.push([this.word(this.#machine.scalars, 0), command.errors]);
    }
  }

  #dispatch({ pipeline, group, groups, offset, arguments: indirect }) {
    const pass = (this.#pass ??= this.outside().beginComputePass());
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    if (groups) pass.dispatchWorkgroups(...groups);
    else pass.dispatchWorkgroupsIndirect(indirect, offset);
  }

  #render(texture, load) {
    return this.outside().beginRenderPass({ colorAttachments: [{ view: texture.createView(), storeOp: "store", ...load }] });
  }

  #draw({ pipeline, group, canvas, uniforms, block, indices, counts, arguments: indirect }) {
    // A vertex stage cannot bind the scalars' buffer, so numbers on the device are copied over their uniforms.
    uniforms.forEach(({ scalar }, at) => {
      if (scalar) this.outside().copyBufferToBuffer(this.#machine.scalars, 4 * scalar, block, 4 * at, 4);
    });
    const pass = this.#render(canvas, { loadOp: "load" });
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    if (indices) pass.setIndexBuffer(indices, "uint32");
    if (counts) pass[indices ? "drawIndexed" : "draw"](...counts);
    else pass[indices ? "drawIndexedIndirect" : "drawIndirect"](indirect, 0);
    pass.end();
  }

  /** The host awaits only what lies a submission back, so the device always has work. */
  async #repeat({ trips, flag, body }) {
    let chunk = FIRST_CHUNK, nextLook = chunk, earlierLook = null;
    for (let done = 1; done <= trips; done++) {
      await this.encode(body);
      if (flag !== null && done === nextLook && done < trips) {
        const look = this.word(this.#machine.scalars, flag);
        this.#submit();
        this.#machine.peeks++;
        if (earlierLook && !(await earlierLook())) return;
        earlierLook = look;
        nextLook += chunk = Math.min(2 * chunk, LAST_CHUNK);
      } else if (this.#encoded >= COMMANDS_PER_SUBMISSION) {
        this.#submit();
        const earlier = this.#earlier;
        this.#earlier = this.#device.queue.onSubmittedWorkDone();
        await earlier;
      }
    }
  }
}
