// A client for simulators written in JavaScript. It runs one episode at a time, and requires the npm packages zeromq
// and @msgpack/msgpack.
//
// See skirmish.mjs for the main loop. CURVE is not supported, so the endpoint must be local; use an SSH tunnel for a
// remote learner. Connection failures and errors from the learner are thrown as an Error.

import { decode, encode } from "@msgpack/msgpack";
import { Request } from "zeromq";

const POLL_INTERVAL_MS = 100;
const MAX_MESSAGE_BYTES = 16 << 20;

/** A REQ socket that detects a disconnected or unresponsive learner. */
class Connection {
  endpoint = process.env.TURNLINK_ENDPOINT;
  deadlineSeconds = Number(process.env.TURNLINK_DEADLINE ?? 600);
  #socket;
  #hasConnected = false;
  #isDisconnected = false;

  constructor() {
    if (!this.endpoint?.startsWith("tcp://127.0.0.1:")) {
      throw new Error(`TURNLINK_ENDPOINT must be tcp://127.0.0.1:PORT, not ${this.endpoint}`);
    }
    if (!(this.deadlineSeconds > 0)) {
      throw new Error(`TURNLINK_DEADLINE must be a positive number of seconds, not ${process.env.TURNLINK_DEADLINE}`);
    }
    this.#socket = new Request({ linger: 0, tcpKeepalive: 1, receiveTimeout: POLL_INTERVAL_MS });
    // An SSH tunnel whose remote end is down accepts a connection and then closes it, so a disconnect counts only
    // after a handshake.
    this.#socket.events.on("handshake", () => (this.#hasConnected = true));
    this.#socket.events.on("disconnect", () => (this.#isDisconnected = this.#hasConnected));
    this.#socket.connect(this.endpoint);
  }

  /** Sends `message`. Returns the reply if its type is "orders", returns null for "stop", and throws for "error". */
  async sendRequest(message) {
    const data = encode(message);
    if (data.length > MAX_MESSAGE_BYTES) throw new Error(`the message has ${data.length} bytes; the limit is 16 MiB`);
    await this.#socket.send(data);
    const reply = decode(await this.#receiveReply());
    if (reply.type === "error") throw this.createLearnerError(`reported an error: ${reply.message}`);
    return reply.type === "stop" ? null : reply;
  }

  /** Waits for a reply. Elapsed time is counted in poll intervals, so it excludes suspensions of the process. */
  async #receiveReply() {
    for (let elapsedSeconds = 0; elapsedSeconds < this.deadlineSeconds; elapsedSeconds += POLL_INTERVAL_MS / 1000) {
      // Receive once more after a disconnect, because the last reply may still be in transit.
      const wasDisconnected = this.#isDisconnected;
      try {
        const [frame] = await this.#socket.receive();
        return frame;
      } catch (error) {
        if (error.code !== "EAGAIN") throw error;
      }
      if (wasDisconnected) throw this.createLearnerError("disconnected");
    }
    throw this.createLearnerError(`did not respond within the deadline of ${this.deadlineSeconds} s`);
  }

  createLearnerError(detail) {
    return new Error(`the learner at ${this.endpoint} ${detail}`);
  }

  [Symbol.dispose]() {
    this.#socket.close();
  }
}

const isArrayOrTypedArray = (value) => Array.isArray(value) || ArrayBuffer.isView(value);

/** Recursively converts typed arrays to arrays, and BigInts to numbers. */
function toSerializable(value) {
  if (isArrayOrTypedArray(value)) return Array.from(value, toSerializable);
  return typeof value === "bigint" ? Number(value) : value;
}

/** Returns the column names of `declaration`, which is an array of names or an object keyed by name. */
function getColumnNames(declaration = []) {
  return Array.isArray(declaration) ? declaration : Object.keys(declaration);
}

function mapValues(object, transform) {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, transform(value, key)]));
}

/** An episode that the learner has started. Initialize the simulation from its `seed` and `factors`. */
class Episode {
  #connection;
  #id;
  #worldColumnNames;
  #vectorColumnNames;
  /** The message that reports the outcomes, or null until `finish` is called. */
  finalMessage = null;

  constructor(connection, description, reply) {
    this.#connection = connection;
    this.#id = reply.start.episode;
    this.#worldColumnNames = getColumnNames(description.world);
    this.#vectorColumnNames = [...getColumnNames(description.vectors), ...Object.values(description.masks ?? {})];
    this.seed = reply.start.seed[0];
    this.factors = mapValues(reply.start.factors, (column) => column[0]);
    this.decideEvery = reply.decide_every ?? 1;
  }

  /**
   * Sends the state and waits for the parameters.
   *
   * A value is a number, a string (for a category or an id) or an array (for a vector or a mask).
   *
   * @param columns The state, by column name. A world column is one value. An agent column is an array or typed array
   *   with one value per agent, or one value for all agents.
   * @returns An array per parameter, with one value per controlled agent in the order sent.
   */
  async decide(columns) {
    const reply = await this.#connection.sendRequest({ type: "turn", running: this.#encodeState(columns) });
    if (!reply) throw this.#connection.createLearnerError("sent 'stop' during an episode");
    return reply.parameters;
  }

  /**
   * Ends the episode.
   *
   * @param outcomes A value per outcome. null or NaN marks a missing outcome.
   * @param lastState Optional final state, in the format of `decide`. It is used for replays and the final rewards.
   */
  finish(outcomes, lastState) {
    const state = lastState ? this.#encodeState(lastState) : { episode: this.#id };
    const outcomeColumns = mapValues(outcomes, (value) => [toSerializable(value)]);
    this.finalMessage = { type: "turn", ended: { ...state, outcomes: outcomeColumns } };
  }

  /** Splits `columns` into the protocol's `world` and `agents` tables, and broadcasts single values to all agents. */
  #encodeState(columns) {
    const world = {};
    const agents = {};
    for (const [name, value] of Object.entries(columns)) {
      const table = this.#worldColumnNames.includes(name) ? world : agents;
      table[name] = toSerializable(value);
    }
    const perAgentName = Object.keys(agents).find((name) => this.#hasRowPerAgent(name, agents[name]));
    const agentCount = perAgentName === undefined ? 1 : agents[perAgentName].length;
    return {
      episode: this.#id,
      agent_count: [agentCount],
      world: mapValues(world, (value) => [value]),
      agents: mapValues(agents, (value, name) =>
        this.#hasRowPerAgent(name, value) ? value : Array(agentCount).fill(value),
      ),
    };
  }

  /** Returns false if `value` is one value for all agents. For a vector or a mask, that value is a flat array. */
  #hasRowPerAgent(name, value) {
    if (!Array.isArray(value)) return false;
    return !this.#vectorColumnNames.includes(name) || value.length === 0 || Array.isArray(value[0]);
  }
}

/**
 * Connects to TURNLINK_ENDPOINT, and yields an `Episode` for each episode that the learner starts.
 *
 * @param description The simulator's description, as in docs/protocol.md.
 */
export async function* episodes(description) {
  using connection = new Connection();
  const token = process.env.TURNLINK_TOKEN;
  let message = { type: "hello", version: 1, token, deadline: connection.deadlineSeconds, description };
  let episode = null;
  try {
    let reply;
    while ((reply = await connection.sendRequest(message))) {
      if (!reply.start) {
        message = { type: "turn" };
        continue;
      }
      episode = new Episode(connection, description, reply);
      yield episode;
      message = episode.finalMessage;
      if (!message) throw new Error("finish() was not called; expected a call before the next episode starts");
      episode = null;
    }
  } finally {
    // Report the outcomes if the caller left its loop, for example to exit after one episode.
    if (episode?.finalMessage) await connection.sendRequest(episode.finalMessage);
  }
}
