import java.io.IOException;
import java.lang.reflect.Array;
import java.net.Socket;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.IntStream;
import org.msgpack.core.MessageBufferPacker;
import org.msgpack.core.MessagePack;
import org.msgpack.value.Value;
import org.msgpack.value.ValueFactory;
import org.zeromq.ZMQ;

/**
 * A client for simulators written in Java. It runs one episode at a time, and requires JeroMQ and msgpack-core.
 *
 * <p>See Skirmish.java for the main loop. CURVE is not supported, so the endpoint must be local; use an SSH tunnel for
 * a remote learner. Connection failures and errors from the learner are thrown as {@link IOException}.
 */
public final class Turnlink implements AutoCloseable {
    private static final int POLL_INTERVAL_MS = 50;
    private static final int MAX_MESSAGE_BYTES = 16 << 20;
    private static final int ZMTP_GREETING_FIRST_BYTE = 0xff;

    private final String endpoint = System.getenv("TURNLINK_ENDPOINT");
    private final double deadlineSeconds = Double.parseDouble(System.getenv().getOrDefault("TURNLINK_DEADLINE", "600"));
    private final ZMQ.Context context;
    private final ZMQ.Socket socket;
    private final ZMQ.Socket monitor;
    private Map<String, Value> reply;
    private Map<String, Value> episodeStart;

    /** Measures the time spent waiting, excluding periods in which the process was suspended. */
    private static final class Stopwatch {
        private double elapsedSeconds;
        private long lastReadNanos = System.nanoTime();

        /** Returns the elapsed time. A gap of over 1 s between calls indicates a suspension, and counts as 1 s. */
        double getElapsedSeconds() {
            long nowNanos = System.nanoTime();
            elapsedSeconds += Math.min((nowNanos - lastReadNanos) / 1e9, 1);
            lastReadNanos = nowNanos;
            return elapsedSeconds;
        }
    }

    /**
     * Connects to TURNLINK_ENDPOINT.
     *
     * @param description the simulator's description, as in docs/protocol.md, built from maps and lists
     */
    public Turnlink(Map<String, ?> description) throws IOException {
        if (endpoint == null || !endpoint.startsWith("tcp://127.0.0.1:")) {
            throw new IOException("TURNLINK_ENDPOINT must be tcp://127.0.0.1:PORT, not " + endpoint);
        }
        waitForLearner();
        context = ZMQ.context(1);
        socket = context.socket(ZMQ.REQ);
        socket.setLinger(0);
        socket.setTCPKeepAlive(1);
        socket.setReceiveTimeOut(POLL_INTERVAL_MS);
        socket.monitor("inproc://events", ZMQ.EVENT_DISCONNECTED);
        monitor = context.socket(ZMQ.PAIR);
        monitor.connect("inproc://events");
        socket.connect(endpoint);
        try {
            sendRequest(Map.of(
                    "type", "hello",
                    "version", 1,
                    "token", System.getenv().getOrDefault("TURNLINK_TOKEN", ""),
                    "deadline", deadlineSeconds,
                    "description", description));
        } catch (IOException | RuntimeException error) {
            close();
            throw error;
        }
    }

    /** Waits for the next episode. Returns true when one starts, or false when the learner sends "stop". */
    public boolean next() throws IOException {
        while (!isStopped() && !reply.containsKey("start")) {
            sendRequest(Map.of("type", "turn"));
        }
        episodeStart = isStopped() ? null : toMap(reply.get("start"));
        return episodeStart != null;
    }

    /** Returns the seed of the current episode. */
    public int seed() {
        return getFirstRow(episodeStart.get("seed")).asIntegerValue().toInt();
    }

    /** Returns a numeric factor of the current episode, or {@code defaultValue} if the study does not set it. */
    public double factor(String name, double defaultValue) {
        Value column = toMap(episodeStart.get("factors")).get(name);
        return column == null ? defaultValue : toDouble(getFirstRow(column));
    }

    /** Returns a string factor of the current episode, or {@code defaultValue} if the study does not set it. */
    public String factor(String name, String defaultValue) {
        Value column = toMap(episodeStart.get("factors")).get(name);
        return column == null ? defaultValue : getFirstRow(column).toString();
    }

    /** Returns a boolean factor of the current episode, or {@code defaultValue} if the study does not set it. */
    public boolean factor(String name, boolean defaultValue) {
        return factor(name, defaultValue ? 1 : 0) != 0;
    }

    /**
     * Sends the state and waits for the parameters.
     *
     * <p>A value is a number, a string (for a category or an id) or an array (for a vector or a mask).
     * NaN or null marks a missing reading.
     *
     * @param world one value per world column
     * @param agents an array or list per agent column, with one value per agent
     * @return an array per parameter, with one value per controlled agent in the order sent
     */
    public Map<String, double[]> decide(Map<String, ?> world, Map<String, ?> agents) throws IOException {
        sendRequest(Map.of("type", "turn", "running", encodeState(world, agents)));
        if (isStopped()) {
            throw createLearnerException("sent 'stop' during an episode");
        }
        Map<String, double[]> parameters = new HashMap<>();
        toMap(reply.get("parameters")).forEach((name, column) -> parameters.put(name, toDoubleArray(column)));
        return parameters;
    }

    /** Ends the current episode. NaN in {@code outcomes} marks a missing outcome. */
    public void finish(Map<String, ? extends Number> outcomes) throws IOException {
        Map<String, ?> ended = Map.of("episode", episodeStart.get("episode"), "outcomes", toSingleRowTable(outcomes));
        sendRequest(Map.of("type", "turn", "ended", ended));
    }

    /**
     * Ends the current episode and sends its final state, which is used for replays and the final rewards.
     *
     * @param world the final world columns, as for {@link #decide}
     * @param agents the final agent columns, as for {@link #decide}
     */
    public void finish(Map<String, ? extends Number> outcomes, Map<String, ?> world, Map<String, ?> agents)
            throws IOException {
        Map<String, Object> ended = encodeState(world, agents);
        ended.put("outcomes", toSingleRowTable(outcomes));
        sendRequest(Map.of("type", "turn", "ended", ended));
    }

    @Override
    public void close() {
        socket.monitor(null, 0);
        socket.close();
        monitor.close();
        context.term();
    }

    private Map<String, Object> encodeState(Map<String, ?> world, Map<String, ?> agents) {
        Object firstColumn = agents.values().iterator().next();
        int agentCount = firstColumn instanceof List<?> list ? list.size() : Array.getLength(firstColumn);
        return new HashMap<>(Map.of(
                "episode", episodeStart.get("episode"),
                "agent_count", List.of(agentCount),
                "world", toSingleRowTable(world),
                "agents", agents));
    }

    /**
     * Waits until the endpoint sends a ZMTP greeting. An SSH tunnel whose remote end is down accepts a connection and
     * then closes it, which the socket monitor would report as a disconnected learner.
     */
    private void waitForLearner() throws IOException {
        int port = Integer.parseInt(endpoint.substring(endpoint.lastIndexOf(':') + 1));
        Stopwatch stopwatch = new Stopwatch();
        while (!isZmqListening(port)) {
            if (stopwatch.getElapsedSeconds() > deadlineSeconds) {
                throw createLearnerException("was not reachable within the deadline of " + deadlineSeconds + " s");
            }
            LockSupport.parkNanos(POLL_INTERVAL_MS * 1_000_000L);
        }
    }

    private static boolean isZmqListening(int port) {
        try (Socket probe = new Socket("127.0.0.1", port)) {
            probe.setSoTimeout(1000);
            return probe.getInputStream().read() == ZMTP_GREETING_FIRST_BYTE;
        } catch (IOException error) {
            return false;
        }
    }

    /** Sends {@code message} and stores the response in {@code reply}. Throws if the response is an error. */
    private void sendRequest(Map<String, ?> message) throws IOException {
        MessageBufferPacker packer = MessagePack.newDefaultBufferPacker();
        packer.packValue(toMsgpackValue(message));
        byte[] data = packer.toByteArray();
        if (data.length > MAX_MESSAGE_BYTES) {
            throw new IOException("the message has " + data.length + " bytes; the limit is 16 MiB");
        }
        socket.send(data, 0);
        reply = toMap(MessagePack.newDefaultUnpacker(receiveReply()).unpackValue());
        if (hasReplyType("error")) {
            throw createLearnerException("reported an error: " + reply.get("message").asStringValue().asString());
        }
    }

    /** Waits for a reply. Throws if the learner disconnects or the deadline passes. */
    private byte[] receiveReply() throws IOException {
        Stopwatch stopwatch = new Stopwatch();
        boolean isDisconnected = false;
        byte[] data;
        while ((data = socket.recv(0)) == null) {
            // Fail one receive call after the disconnect event, because the last reply may still be in transit.
            if (isDisconnected) {
                throw createLearnerException("disconnected");
            }
            if (stopwatch.getElapsedSeconds() > deadlineSeconds) {
                throw createLearnerException("did not respond within the deadline of " + deadlineSeconds + " s");
            }
            isDisconnected = ZMQ.Event.recv(monitor, ZMQ.DONTWAIT) != null;
        }
        return data;
    }

    private boolean isStopped() {
        return hasReplyType("stop");
    }

    private boolean hasReplyType(String type) {
        return reply.get("type").asStringValue().asString().equals(type);
    }

    private IOException createLearnerException(String detail) {
        return new IOException("the learner at " + endpoint + " " + detail);
    }

    private static Value getFirstRow(Value column) {
        return column.asArrayValue().get(0);
    }

    private static double toDouble(Value value) {
        if (value.isBooleanValue()) {
            return value.asBooleanValue().getBoolean() ? 1 : 0;
        }
        return value.asNumberValue().toDouble();
    }

    private static double[] toDoubleArray(Value column) {
        return column.asArrayValue().list().stream().mapToDouble(Turnlink::toDouble).toArray();
    }

    private static Map<String, Value> toMap(Value msgpackMap) {
        Map<String, Value> entries = new HashMap<>();
        msgpackMap.asMapValue().map().forEach((key, value) -> entries.put(key.asStringValue().asString(), value));
        entries.values().removeIf(Value::isNilValue); // the protocol treats nil as absent
        return entries;
    }

    private static Map<String, Object> toSingleRowTable(Map<String, ?> values) {
        Map<String, Object> columns = new HashMap<>();
        values.forEach((name, value) -> columns.put(name, Collections.singletonList(value)));
        return columns;
    }

    /** Converts nested maps, lists, arrays and scalars to msgpack values. An enum constant becomes a string. */
    private static Value toMsgpackValue(Object object) {
        if (object == null) {
            return ValueFactory.newNil();
        } else if (object instanceof Value value) {
            return value;
        } else if (object instanceof Map<?, ?> map) {
            Map<Value, Value> entries = new LinkedHashMap<>();
            map.forEach((key, value) -> entries.put(toMsgpackValue(key), toMsgpackValue(value)));
            return ValueFactory.newMap(entries);
        } else if (object instanceof List<?> list) {
            return ValueFactory.newArray(list.stream().map(Turnlink::toMsgpackValue).toList());
        } else if (object.getClass().isArray()) {
            IntStream indices = IntStream.range(0, Array.getLength(object));
            return toMsgpackValue(indices.mapToObj(index -> Array.get(object, index)).toList());
        } else if (object instanceof String || object instanceof Enum) {
            return ValueFactory.newString(object.toString());
        } else if (object instanceof Boolean flag) {
            return ValueFactory.newBoolean(flag);
        } else if (object instanceof Integer || object instanceof Long) {
            return ValueFactory.newInteger(((Number) object).longValue());
        }
        return ValueFactory.newFloat(((Number) object).doubleValue());
    }
}
