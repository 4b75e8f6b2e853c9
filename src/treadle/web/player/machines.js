// The device's side: memory, pipelines, and the encoding of a plan's commands.

const ROW_ALIGNMENT = 256;
const DEPTH_FORMAT = "depth32float";
const COMMANDS_PER_SUBMISSION = 512;
const STAGING_WORDS = 4096;
// Rounds of a loop between two looks at whether it has ended.
const FIRST_CHUNK = 32,
  LAST_CHUNK = 128;

// The fragment stage has multiplied its colour by its alpha.
const BLENDS = {
  alpha: { srcFactor: "one", dstFactor: "one-minus-src-alpha" },
  add: { srcFactor: "one", dstFactor: "one" },
};

const DEPTH_TESTS = { test: "less-equal", reset: "always" };

const depthAttachment = (texture, depthLoadOp) =>
  texture && { view: texture.createView(), depthLoadOp, depthClearValue: 1, depthStoreOp: "store" };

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
    device.lost.then(
      ({ message }) => (this.#broken ??= deviceError(`The device was lost; load the plan again. ${message}`)),
    );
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
    const { device } = this,
      script = this.#script,
      B = GPUBufferUsage,
      T = GPUTextureUsage;
    this.memories = script.memories.map(({ bytes, width, height, isDepth }) =>
      width
        ? device.createTexture({
            size: [width, height],
            format: isDepth ? DEPTH_FORMAT : FORMAT,
            usage: T.RENDER_ATTACHMENT | T.COPY_SRC | T.COPY_DST,
          })
        : device.createBuffer({
            size: bytes,
            usage: B.STORAGE | B.COPY_SRC | B.COPY_DST | B.INDEX | B.INDIRECT,
          }),
    );
    this.canvases = this.memories.filter((memory) => memory.format === FORMAT);
    // The first three are the device's own: the scalars, the partials and the indirect arguments.
    [this.scalars, , this.arguments] = this.memories;
    this.reset();
    this.#commands = await this.#prepared(script.commands);
  }

  reset() {
    const { queue } = this.device,
      encoder = this.device.createCommandEncoder();
    this.numbers = Uint32Array.from(this.#script.numbers);
    this.#script.memories.forEach(({ words, repeated, start, width, height, isDepth }, at) => {
      const memory = this.memories[at];
      if (isDepth) {
        const depthStencilAttachment = depthAttachment(memory, "clear");
        return encoder.beginRenderPass({ colorAttachments: [], depthStencilAttachment }).end();
      }
      if (!words && !width) return encoder.clearBuffer(memory);
      const data =
        start === undefined
          ? new Uint32Array(words ?? width * height).fill(repeated ?? 0)
          : new Uint32Array(this.#contents, start, words);
      if (width) queue.writeTexture({ texture: memory }, data, { bytesPerRow: 4 * width }, [width, height]);
      else queue.writeBuffer(memory, 0, data);
    });
    queue.submit([encoder.finish()]);
  }

  /** Copies all memory, and gives a function that brings it back and frees the copies. */
  save() {
    const { device } = this;
    const copies = this.memories.map(({ size, usage, width, height, format }) =>
      format
        ? device.createTexture({ size: [width, height], format, usage })
        : device.createBuffer({ size, usage }),
    );
    const copy = (sources, targets) => {
      const encoder = device.createCommandEncoder();
      sources.forEach((source, at) => {
        const { size, width, height, format } = source;
        if (format) encoder.copyTextureToTexture({ texture: source }, { texture: targets[at] }, [width, height]);
        else encoder.copyBufferToBuffer(source, 0, targets[at], 0, size);
      });
      device.queue.submit([encoder.finish()]);
    };
    copy(this.memories, copies);
    return () => {
      copy(copies, this.memories);
      for (const each of copies) each.destroy();
    };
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
        const data = Uint32Array.from(words, (word) =>
          typeof word === "number" ? word : (this.numbers[word.input] ?? 0),
        );
        this.device.queue.writeBuffer(buffer, 0, data);
      }
      const encoding = new Encoding(this);
      const faultWords = this.#script.errors.reduce((most, { words }) => Math.max(most, words), 1);
      encoding.outside().clearBuffer(this.scalars, 0, 4 * faultWords);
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
    return Promise.all(
      commands.map(async (command) => {
        const made = { ...command, errors: this.#script.errors[command.errors] };
        made.block = command.uniforms ? this.#block(command.uniforms) : block;
        for (const key of ["canvas", "depths", "indices"]) made[key] = this.memories[command[key]];
        if (command.body) made.body = await this.#prepared(command.body, made.block);
        else if (command.kind !== "clear") Object.assign(made, await this.#bound(command, made.block));
        return made;
      }),
    );
  }

  #block(words) {
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const buffer = this.device.createBuffer({ size: padded(4 * words.length, 16), usage });
    this.#uniforms.push({ buffer, words });
    return buffer;
  }

  async #bound(command, block) {
    const names = command.compute ? ["compute"] : ["vertex", "fragment"];
    const key = JSON.stringify([command.blend, command.depth, names.map((name) => command[name].shader)]);
    if (!this.#pipelines.has(key)) this.#pipelines.set(key, this.#pipeline(command, names));
    const { pipeline, layout } = await this.#pipelines.get(key);
    const buffers = [
      block,
      ...names.flatMap((name) => command[name].bindings.map(([memory]) => this.memories[memory])),
    ];
    if (command.compute?.constants.length) buffers.push(this.#block(command.compute.constants));
    const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
    return { pipeline, group: this.device.createBindGroup({ layout, entries }) };
  }

  async #pipeline(command, names) {
    const { device } = this,
      stages = {},
      kinds = [{ visibility: 0, buffer: { type: "uniform" } }];
    for (const name of names) {
      const visibility = GPUShaderStage[name.toUpperCase()];
      stages[name] = {
        module: device.createShaderModule({ code: this.#script.shaders[command[name].shader] }),
      };
      kinds[0].visibility |= visibility;
      for (const [, writes] of command[name].bindings) {
        kinds.push({ visibility, buffer: { type: writes ? "storage" : "read-only-storage" } });
      }
      if (command[name].constants.length) kinds.push({ visibility, buffer: { type: "uniform" } });
    }
    const layout = device.createBindGroupLayout({
      entries: kinds.map((kind, binding) => ({ binding, ...kind })),
    });
    const descriptor = { layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }), ...stages };
    if (stages.compute) return { layout, pipeline: await device.createComputePipelineAsync(descriptor) };
    const blend = BLENDS[command.blend];
    stages.fragment.targets = [{ format: FORMAT, blend: blend && { color: blend, alpha: blend } }];
    const depthCompare = DEPTH_TESTS[command.depth];
    if (depthCompare) descriptor.depthStencil = { format: DEPTH_FORMAT, depthWriteEnabled: true, depthCompare };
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
    const buffer = this.#device.createBuffer({
      size,
      usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST,
    });
    let copied;
    this.#unsent.push(() => {
      copied = buffer
        .mapAsync(GPUMapMode.READ)
        .then(() => buffer.getMappedRange().slice(0))
        .finally(() => buffer.destroy());
      // A look that nobody waits for any more may fail unseen.
      copied.catch(() => {});
    });
    return [buffer, () => copied];
  }

  words(source, at, count) {
    if (!this.#words || this.#words.used + count > STAGING_WORDS) {
      this.#words = { used: 0, staging: this.#staging(4 * Math.max(count, STAGING_WORDS)) };
    }
    const [buffer, bytes] = this.#words.staging,
      place = this.#words.used;
    this.#words.used += count;
    this.outside().copyBufferToBuffer(source, 4 * at, buffer, 4 * place, 4 * count);
    return async () => new Uint32Array(await bytes(), 4 * place, count);
  }

  word(source, at) {
    const words = this.words(source, at, 1);
    return async () => (await words())[0];
  }

  bytes(source, size) {
    const [buffer, bytes] = this.#staging(padded(size, 4));
    this.outside().copyBufferToBuffer(source, 0, buffer, 0, buffer.size);
    return bytes;
  }

  pixels(texture) {
    const { width, height } = texture,
      bytesPerRow = padded(4 * width, ROW_ALIGNMENT);
    const [buffer, bytes] = this.#staging(bytesPerRow * height);
    this.outside().copyTextureToBuffer({ texture }, { buffer, bytesPerRow }, [width, height]);
    return async () => {
      const rows = await bytes(),
        pixels = new Uint8ClampedArray(4 * width * height);
      for (let row = 0; row < height; row++)
        pixels.set(new Uint8Array(rows, row * bytesPerRow, 4 * width), 4 * width * row);
      return pixels;
    };
  }

  /** Gives the value of a form, or throws the earliest failure. */
  async finish(form) {
    const value = beginReading(form, this, this.#machine);
    const done = this.word(this.#machine.scalars, 0);
    this.#submit();
    for (const [words, errors] of (await done()) ? this.#faults : []) {
      const found = await words();
      if (found[0]) throw failureOf(found, errors.sites);
    }
    return value();
  }

  async encode(commands) {
    for (const command of commands) {
      if (command.kind === "dispatch") this.#dispatch(command);
      else if (command.kind === "launch") await this.encode(command.body);
      else if (command.kind === "repeat") await this.#repeat(command);
      else if (command.kind === "draw") this.#draw(command);
      else
        this.#render(command, {
          loadOp: "clear",
          clearValue: command.levels.map((level) => level / 255),
        }).end();
      this.#encoded++;
      const { errors } = command;
      if (errors) this.#faults.push([this.words(this.#machine.scalars, 0, errors.words), errors]);
    }
  }

  #dispatch({ pipeline, group, groups, offset }) {
    const pass = (this.#pass ??= this.outside().beginComputePass());
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    if (groups) pass.dispatchWorkgroups(...groups);
    else pass.dispatchWorkgroupsIndirect(this.#machine.arguments, offset);
  }

  #render({ canvas, depths }, load) {
    return this.outside().beginRenderPass({
      colorAttachments: [{ view: canvas.createView(), storeOp: "store", ...load }],
      depthStencilAttachment: depthAttachment(depths, load.loadOp),
    });
  }

  #draw({ pipeline, group, canvas, depths, uniforms, block, indices, counts }) {
    // A vertex stage cannot bind the scalars' buffer, so its numbers are copied over their uniforms.
    uniforms.forEach(({ scalar }, at) => {
      if (scalar) this.outside().copyBufferToBuffer(this.#machine.scalars, 4 * scalar, block, 4 * at, 4);
    });
    const pass = this.#render({ canvas, depths }, { loadOp: "load" });
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    if (indices) pass.setIndexBuffer(indices, "uint32");
    if (counts) pass[indices ? "drawIndexed" : "draw"](...counts);
    else pass[indices ? "drawIndexedIndirect" : "drawIndirect"](this.#machine.arguments, 0);
    pass.end();
  }

  /** The host awaits only what lies a submission back, so the device always has work. */
  async #repeat({ trips, flag, body }) {
    let chunk = FIRST_CHUNK,
      nextLook = chunk,
      earlierLook = null;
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
