// Runs a Treadle plan on the browser's WebGPU. It has no dependencies.
//
//   const plan = await load();
//   const result = await plan.run({ tol: 1e-6 });

const REVISION = 4;
const FORMAT = "rgba8unorm";
const BROWSERS = `These browsers have WebGPU:
- Chrome and Edge from version 113 on Windows (x86-64), macOS and ChromeOS
- Chrome from version 121 on most Android devices, and from 144 on Linux with some GPUs
- Firefox from version 141 on Windows, and from 147 on Macs with Apple silicon
- Safari from version 26 on macOS 26, iOS and iPadOS
Elsewhere it may need a flag: see https://github.com/gpuweb/gpuweb/wiki/Implementation-Status`;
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

/** Fetches a plan and compiles its shaders. `url` is that of its plan.json; `device` is one to share. */
export async function load({ url = new URL("plan.json", import.meta.url), device } = {}) {
  const ownsDevice = !device;
  device ??= await openDevice();
  url = new URL(url, location.href);
  const [script, contents] = await Promise.all([
    fetched(url).then((response) => response.json()),
    fetched(new URL("plan.bin", url)).then((response) => response.arrayBuffer()),
  ]);
  if (script.revision !== REVISION || script.bytes !== contents.byteLength) {
    throw new Error(
      `${url}, plan.bin and treadle.js are not from one build; run \`treadle build --web\` again`,
    );
  }
  const machine = new Machine(device, script, contents, ownsDevice);
  await machine.turn(() => machine.prepare());
  return new Plan(machine, script);
}

async function openDevice() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (adapter) return adapter.requestDevice();
  const cause = navigator.gpu
    ? "This browser's WebGPU found no usable GPU"
    : isSecureContext
      ? "This browser has no WebGPU"
      : "WebGPU is offered only to pages from https:// or localhost";
  const need = `${cause}. The plan needs WebGPU, and there is no CPU fallback in a browser.`;
  throw deviceError(isSecureContext ? `${need}\n${BROWSERS}` : need);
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
    const texture = this.#canvas(index),
      { device } = this,
      { width, height } = texture;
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
      let frame = 0,
        start;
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

  /** Shows the next frame, with canvas `n` of the plan on the `n`th element, and then undoes that frame. */
  async preview(...elements) {
    const machine = this.#machine,
      saved = machine.turn(() => machine.save());
    await Promise.all([
      saved,
      this.step(),
      ...elements.map((element, index) => this.show(element, index)),
      machine.turn(async () => (await saved)()),
    ]);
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
    throw new RangeError(
      `there is no canvas ${index}: program \`${this.name}\` draws on ${this.canvases.length}`,
    );
  }
}
