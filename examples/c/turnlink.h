/* turnlink.h: a header-only client for simulators written in C99. It runs one episode at a time.
 *
 * Link with -lzmq -lmsgpackc (-lmsgpack-c on some systems). See skirmish.c for the main loop.
 *
 * Public functions that return int return -1 on failure and write the cause to client->error. Names that end in an
 * underscore are private. CURVE is not supported, so the endpoint must be local; use an SSH tunnel for a remote
 * learner.
 */
#ifndef TURNLINK_H
#define TURNLINK_H

#include <msgpack.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#define TURNLINK_POLL_INTERVAL_MS_ 50 /* receive timeout between checks for a disconnect and for the deadline */
#define TURNLINK_MAX_MESSAGE_BYTES_ (16 << 20)

typedef struct {
    const char *name;
    double default_value, low, high;
    int logarithmic; /* 1 for a log scale */
} turnlink_parameter;

typedef struct {
    const char *name;
    double low, high;
    int whole; /* 1 if the factor takes only integers */
} turnlink_factor;

/* The documentation of a column, parameter, factor or outcome, for reports. */
typedef struct {
    const char *name;
    const char *meaning, *unit; /* may be NULL */
} turnlink_meaning;

/* The simulator's description, as in docs/protocol.md. Each array is terminated by a NULL name. */
typedef struct {
    const char *name;
    const char *const *world; /* may be NULL */
    const char *const *agents;
    const char *const *outcomes;
    const turnlink_parameter *parameters;
    const turnlink_factor *factors; /* may be NULL */
    int unseeded;                   /* 1 if the simulator cannot be seeded */
    const char *const *whole;       /* names of the integer parameters; may be NULL */
    const char *reward;             /* name of the reward column; may be NULL */
    int reuses_ids;                 /* 1 if an id that was absent for a turn identifies a new agent */
    const char *about;              /* a summary of the model, for reports; may be NULL */
    const turnlink_meaning *meanings; /* may be NULL */
} turnlink_description;

/* The client's state. Only `seed` and `error` are public. */
typedef struct {
    long seed;        /* seed of the current episode */
    char error[1024]; /* empty until a call fails */

    const turnlink_description *description;
    const char *endpoint;
    double deadline_seconds;
    long episode_id;
    int has_connected;
    void *context, *socket, *monitor;
    msgpack_sbuffer send_buffer;
    msgpack_packer packer;
    msgpack_unpacked reply;
    zmq_msg_t reply_frame; /* owns the bytes that `reply` points to */
    double *factor_values;
    int *is_factor_set;
} turnlink;

/* ---- Helpers ---- */

/* Writes a printf-style message to client->error and returns -1. */
static inline int turnlink_set_error_(turnlink *client, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(client->error, sizeof client->error, format, arguments);
    va_end(arguments);
    return -1;
}

static inline int turnlink_set_zmq_error_(turnlink *client) {
    return turnlink_set_error_(client, "cannot connect to the learner at %s: %s", client->endpoint,
                               zmq_strerror(zmq_errno()));
}

static inline size_t turnlink_count_names_(const char *const *names) {
    size_t count = 0;
    while (names && names[count]) count++;
    return count;
}

static inline size_t turnlink_count_parameters_(const turnlink_description *description) {
    size_t count = 0;
    while (description->parameters[count].name) count++;
    return count;
}

static inline size_t turnlink_count_factors_(const turnlink_description *description) {
    size_t count = 0;
    while (description->factors && description->factors[count].name) count++;
    return count;
}

static inline size_t turnlink_count_meanings_(const turnlink_description *description) {
    size_t count = 0;
    while (description->meanings && description->meanings[count].name) count++;
    return count;
}

/* Returns the index of `name` in `names`, or -1 if it is absent. */
static inline int turnlink_find_name_(const char *const *names, const char *name) {
    for (int i = 0; names && names[i]; i++)
        if (!strcmp(names[i], name)) return i;
    return -1;
}

/* ---- Encoding. A function with a `key` argument appends one map entry to client->send_buffer. ---- */

static inline void turnlink_pack_string_(turnlink *client, const char *string) {
    msgpack_pack_str(&client->packer, strlen(string));
    msgpack_pack_str_body(&client->packer, string, strlen(string));
}

/* Packs `key` and returns the packer, to which the caller writes the value. */
static inline msgpack_packer *turnlink_pack_key_(turnlink *client, const char *key) {
    turnlink_pack_string_(client, key);
    return &client->packer;
}

static inline void turnlink_pack_string_entry_(turnlink *client, const char *key, const char *value) {
    turnlink_pack_key_(client, key);
    turnlink_pack_string_(client, value);
}

static inline void turnlink_pack_bool_entry_(turnlink *client, const char *key, int value) {
    (value ? msgpack_pack_true : msgpack_pack_false)(turnlink_pack_key_(client, key));
}

static inline void turnlink_pack_names_(turnlink *client, const char *key, const char *const *names) {
    msgpack_pack_array(turnlink_pack_key_(client, key), turnlink_count_names_(names));
    while (names && *names) turnlink_pack_string_(client, *names++);
}

static inline void turnlink_pack_single_row_column_(turnlink *client, const char *key, long value) {
    msgpack_pack_array(turnlink_pack_key_(client, key), 1);
    msgpack_pack_long(&client->packer, value);
}

/* Packs the row-major array values[row][column] as a map from column name to column. */
static inline void turnlink_pack_table_(turnlink *client, const char *key, const char *const *column_names,
                                        const double *values, size_t row_count) {
    size_t column_count = turnlink_count_names_(column_names);
    msgpack_pack_map(turnlink_pack_key_(client, key), column_count);
    for (size_t column = 0; column < column_count; column++) {
        msgpack_pack_array(turnlink_pack_key_(client, column_names[column]), row_count);
        for (size_t row = 0; row < row_count; row++)
            msgpack_pack_double(&client->packer, values[row * column_count + column]);
    }
}

/* Packs the four entries that describe the current episode's state. */
static inline void turnlink_pack_state_(turnlink *client, const double *world, size_t agent_count,
                                        const double *agents) {
    turnlink_pack_single_row_column_(client, "episode", client->episode_id);
    turnlink_pack_single_row_column_(client, "agent_count", (long)agent_count);
    turnlink_pack_table_(client, "world", client->description->world, world, 1);
    turnlink_pack_table_(client, "agents", client->description->agents, agents, agent_count);
}

/* Clears the send buffer and starts a message that has `extra_key_count` keys besides "type". */
static inline void turnlink_begin_message_(turnlink *client, const char *type, size_t extra_key_count) {
    msgpack_sbuffer_clear(&client->send_buffer);
    msgpack_pack_map(&client->packer, extra_key_count + 1);
    turnlink_pack_string_entry_(client, "type", type);
}

static inline void turnlink_pack_description_(turnlink *client) {
    const turnlink_description *description = client->description;
    msgpack_pack_map(turnlink_pack_key_(client, "description"), description->reward ? 11 : 10);
    turnlink_pack_string_entry_(client, "name", description->name ? description->name : "simulator");
    turnlink_pack_bool_entry_(client, "seeded", !description->unseeded);
    turnlink_pack_bool_entry_(client, "reuses_ids", description->reuses_ids);
    if (description->reward) turnlink_pack_string_entry_(client, "reward", description->reward);
    turnlink_pack_names_(client, "world", description->world);
    turnlink_pack_names_(client, "agents", description->agents);
    turnlink_pack_names_(client, "outcomes", description->outcomes);

    msgpack_pack_map(turnlink_pack_key_(client, "parameters"), turnlink_count_parameters_(description));
    for (const turnlink_parameter *parameter = description->parameters; parameter->name; parameter++) {
        msgpack_pack_map(turnlink_pack_key_(client, parameter->name), 5);
        turnlink_pack_bool_entry_(client, "whole", turnlink_find_name_(description->whole, parameter->name) >= 0);
        msgpack_pack_double(turnlink_pack_key_(client, "default"), parameter->default_value);
        msgpack_pack_double(turnlink_pack_key_(client, "low"), parameter->low);
        msgpack_pack_double(turnlink_pack_key_(client, "high"), parameter->high);
        turnlink_pack_string_entry_(client, "scale", parameter->logarithmic ? "log" : "linear");
    }

    msgpack_pack_map(turnlink_pack_key_(client, "factors"), turnlink_count_factors_(description));
    for (const turnlink_factor *factor = description->factors; factor && factor->name; factor++) {
        msgpack_pack_map(turnlink_pack_key_(client, factor->name), 3);
        msgpack_pack_double(turnlink_pack_key_(client, "low"), factor->low);
        msgpack_pack_double(turnlink_pack_key_(client, "high"), factor->high);
        turnlink_pack_bool_entry_(client, "whole", factor->whole);
    }

    turnlink_pack_string_entry_(client, "about", description->about ? description->about : "");
    msgpack_pack_map(turnlink_pack_key_(client, "meanings"), turnlink_count_meanings_(description));
    for (const turnlink_meaning *entry = description->meanings; entry && entry->name; entry++) {
        msgpack_pack_map(turnlink_pack_key_(client, entry->name), 2);
        turnlink_pack_string_entry_(client, "meaning", entry->meaning ? entry->meaning : "");
        turnlink_pack_string_entry_(client, "unit", entry->unit ? entry->unit : "");
    }
}

static inline void turnlink_pack_hello_(turnlink *client) {
    const char *token = getenv("TURNLINK_TOKEN");
    turnlink_begin_message_(client, "hello", 4);
    msgpack_pack_int(turnlink_pack_key_(client, "version"), 1);
    msgpack_pack_double(turnlink_pack_key_(client, "deadline"), client->deadline_seconds);
    turnlink_pack_string_entry_(client, "token", token ? token : "");
    turnlink_pack_description_(client);
}

/* ---- Decoding. A NULL object is treated as an absent value. ---- */

static inline int turnlink_equals_string_(const msgpack_object *object, const char *string) {
    return object && object->type == MSGPACK_OBJECT_STR && object->via.str.size == strlen(string) &&
           !memcmp(object->via.str.ptr, string, strlen(string));
}

/* Returns the value of `key` in `map`, or NULL if it is absent or nil. */
static inline const msgpack_object *turnlink_get_value_(const msgpack_object *map, const char *key) {
    for (size_t i = 0; map && map->type == MSGPACK_OBJECT_MAP && i < map->via.map.size; i++)
        if (turnlink_equals_string_(&map->via.map.ptr[i].key, key) &&
            map->via.map.ptr[i].val.type != MSGPACK_OBJECT_NIL)
            return &map->via.map.ptr[i].val;
    return NULL;
}

static inline int turnlink_has_reply_type_(const turnlink *client, const char *type) {
    return turnlink_equals_string_(turnlink_get_value_(&client->reply.data, "type"), type);
}

/* Reads column[row] into `value`. Returns 1 on success, and 0 if the column or the row is absent. */
static inline int turnlink_read_number_(const msgpack_object *column, size_t row, double *value) {
    if (!column || column->type != MSGPACK_OBJECT_ARRAY || row >= column->via.array.size) return 0;
    const msgpack_object *number = &column->via.array.ptr[row];
    *value = number->type == MSGPACK_OBJECT_POSITIVE_INTEGER   ? (double)number->via.u64
             : number->type == MSGPACK_OBJECT_NEGATIVE_INTEGER ? (double)number->via.i64
                                                               : number->via.f64;
    return 1;
}

/* Unpacks client->reply_frame into client->reply. Returns 0 for "orders" or "stop", and -1 for any other reply. */
static inline int turnlink_parse_reply_(turnlink *client) {
    const char *data = (const char *)zmq_msg_data(&client->reply_frame);
    size_t size = zmq_msg_size(&client->reply_frame), offset = 0;
    if (msgpack_unpack_next(&client->reply, data, size, &offset) != MSGPACK_UNPACK_SUCCESS)
        return turnlink_set_error_(client, "the learner at %s sent invalid msgpack", client->endpoint);
    if (turnlink_has_reply_type_(client, "orders") || turnlink_has_reply_type_(client, "stop")) return 0;
    const msgpack_object *message = turnlink_get_value_(&client->reply.data, "message");
    if (!message || message->type != MSGPACK_OBJECT_STR)
        return turnlink_set_error_(client, "the learner at %s sent an unknown message type; expected 'orders', "
                                           "'stop' or 'error'", client->endpoint);
    return turnlink_set_error_(client, "the learner at %s reported an error: %.*s", client->endpoint,
                               (int)message->via.str.size, message->via.str.ptr);
}

/* ---- Transport ---- */

/* Drains the socket monitor. Returns 1 if the connection has closed after a successful handshake. */
static inline int turnlink_poll_disconnect_(turnlink *client) {
    unsigned char frame[256];
    int is_disconnected = 0;
    while (zmq_recv(client->monitor, frame, sizeof frame, ZMQ_DONTWAIT) >= 0) {
        uint16_t event;
        memcpy(&event, frame, sizeof event);
        /* Discard the event's second frame, which holds the address. */
        while (zmq_recv(client->monitor, frame, sizeof frame, 0) < 0 && zmq_errno() == EINTR) continue;
        client->has_connected |= event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED;
        is_disconnected |= client->has_connected && event == ZMQ_EVENT_DISCONNECTED;
    }
    return is_disconnected;
}

/* Receives into client->reply_frame. Returns 0, or -1 if the learner disconnects or the deadline passes. */
static inline int turnlink_receive_reply_(turnlink *client) {
    /* The learner's last reply may still be in transit when the disconnect is reported. */
    const double grace_period_seconds = TURNLINK_POLL_INTERVAL_MS_ / 2000.0;
    double elapsed_seconds = 0, disconnect_time = -1;
    for (;;) {
        /* Measure each receive call, because a signal can interrupt it before the timeout. */
        void *stopwatch = zmq_stopwatch_start();
        const int has_reply = zmq_msg_recv(&client->reply_frame, client->socket, 0) >= 0;
        const double wait_seconds = zmq_stopwatch_stop(stopwatch) / 1e6;
        if (has_reply) return 0;
        elapsed_seconds += wait_seconds < 1 ? wait_seconds : 1; /* a longer wait means the process was suspended */
        if (disconnect_time < 0 && turnlink_poll_disconnect_(client)) disconnect_time = elapsed_seconds;
        if (disconnect_time >= 0 && elapsed_seconds - disconnect_time > grace_period_seconds)
            return turnlink_set_error_(client, "the learner at %s disconnected", client->endpoint);
        if (elapsed_seconds > client->deadline_seconds)
            return turnlink_set_error_(client, "the learner at %s did not respond within the deadline of %g s",
                                       client->endpoint, client->deadline_seconds);
    }
}

/* Sends client->send_buffer and stores the reply in client->reply. Returns 0, or -1 on failure. */
static inline int turnlink_send_request_(turnlink *client) {
    if (client->send_buffer.size > TURNLINK_MAX_MESSAGE_BYTES_)
        return turnlink_set_error_(client, "the message has %lu bytes; the limit is 16 MiB",
                                   (unsigned long)client->send_buffer.size);
    while (zmq_send(client->socket, client->send_buffer.data, client->send_buffer.size, 0) < 0)
        if (zmq_errno() != EINTR) return turnlink_set_zmq_error_(client);
    return turnlink_receive_reply_(client) < 0 ? -1 : turnlink_parse_reply_(client);
}

static inline void turnlink_create_sockets_(turnlink *client) {
    /* An unreachable host never closes the connection, so TCP keepalive probes start after 30 idle seconds. */
    const struct { int option, value; } settings[] = {
        {ZMQ_LINGER, 0},
        {ZMQ_RCVTIMEO, TURNLINK_POLL_INTERVAL_MS_},
        {ZMQ_TCP_KEEPALIVE, 1},
        {ZMQ_TCP_KEEPALIVE_IDLE, 30},
        {ZMQ_TCP_KEEPALIVE_INTVL, 10},
        {ZMQ_TCP_KEEPALIVE_CNT, 3},
    };
    client->context = zmq_ctx_new();
    client->socket = zmq_socket(client->context, ZMQ_REQ);
    client->monitor = zmq_socket(client->context, ZMQ_PAIR);
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        zmq_setsockopt(client->socket, settings[i].option, &settings[i].value, sizeof(int));
}

/* ---- Public API ---- */

/* Connects to TURNLINK_ENDPOINT and sends `description`, which must outlive `client`. Returns 0 on success.
 * Call turnlink_close even if this fails. */
static inline int turnlink_open(turnlink *client, const turnlink_description *description) {
    const char *deadline = getenv("TURNLINK_DEADLINE"), *endpoint = getenv("TURNLINK_ENDPOINT");
    const int monitored_events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED;
    size_t factor_count = turnlink_count_factors_(description);
    memset(client, 0, sizeof *client);
    client->description = description;
    client->endpoint = endpoint;
    client->deadline_seconds = deadline && atof(deadline) > 0 ? atof(deadline) : 600;
    client->factor_values = (double *)calloc(factor_count + 1, sizeof(double)); /* calloc(0, ...) may return NULL */
    client->is_factor_set = (int *)calloc(factor_count + 1, sizeof(int));
    msgpack_packer_init(&client->packer, &client->send_buffer, msgpack_sbuffer_write);
    zmq_msg_init(&client->reply_frame);
    turnlink_create_sockets_(client);

    if (!endpoint) return turnlink_set_error_(client, "the environment variable TURNLINK_ENDPOINT is not set");
    if (strncmp(endpoint, "tcp://127.0.0.1:", 16) && strncmp(endpoint, "ipc://", 6))
        return turnlink_set_error_(client, "TURNLINK_ENDPOINT must be tcp://127.0.0.1:PORT or ipc://PATH, not %s; "
                                           "use an SSH tunnel for a remote learner", endpoint);
    if (!client->factor_values || !client->is_factor_set ||
        zmq_socket_monitor(client->socket, "inproc://events", monitored_events) ||
        zmq_connect(client->monitor, "inproc://events") || zmq_connect(client->socket, endpoint))
        return turnlink_set_zmq_error_(client);
    turnlink_pack_hello_(client);
    return turnlink_send_request_(client);
}

/* Waits for the next episode. Returns 1 and sets client->seed when one starts, or 0 when the learner sends "stop". */
static inline int turnlink_next(turnlink *client) {
    const msgpack_object *start = NULL;
    while (!client->error[0] && !(start = turnlink_get_value_(&client->reply.data, "start"))) {
        if (turnlink_has_reply_type_(client, "stop")) return 0;
        turnlink_begin_message_(client, "turn", 0);
        turnlink_send_request_(client);
    }
    if (client->error[0]) return -1;

    double episode_id = 0, seed = 0;
    turnlink_read_number_(turnlink_get_value_(start, "episode"), 0, &episode_id);
    turnlink_read_number_(turnlink_get_value_(start, "seed"), 0, &seed);
    client->episode_id = (long)episode_id;
    client->seed = (long)seed;
    const turnlink_factor *factors = client->description->factors;
    for (size_t i = 0; factors && factors[i].name; i++) {
        const msgpack_object *column = turnlink_get_value_(turnlink_get_value_(start, "factors"), factors[i].name);
        client->is_factor_set[i] = turnlink_read_number_(column, 0, &client->factor_values[i]);
    }
    return 1;
}

/* Returns the value of the factor `name` in the current episode, or `default_value` if the study does not set it. */
static inline double turnlink_factor_or(const turnlink *client, const char *name, double default_value) {
    const turnlink_factor *factors = client->description->factors;
    for (size_t i = 0; factors && factors[i].name; i++)
        if (client->is_factor_set[i] && !strcmp(factors[i].name, name)) return client->factor_values[i];
    return default_value;
}

/* Sends the state, world[column] and agents[agent][column], and writes the reply to parameters[agent][parameter].
 * `agents` and `parameters` are row-major with `agent_count` rows; only the rows of controlled agents are written.
 * Returns 0 on success. */
static inline int turnlink_decide(turnlink *client, const double *world, size_t agent_count, const double *agents,
                                  double *parameters) {
    const turnlink_description *description = client->description;
    if (client->error[0]) return -1;
    turnlink_begin_message_(client, "turn", 1);
    msgpack_pack_map(turnlink_pack_key_(client, "running"), 4);
    turnlink_pack_state_(client, world, agent_count, agents);
    if (turnlink_send_request_(client) < 0) return -1;
    if (turnlink_has_reply_type_(client, "stop"))
        return turnlink_set_error_(client, "the learner at %s sent 'stop' during an episode", client->endpoint);

    const msgpack_object *parameter_columns = turnlink_get_value_(&client->reply.data, "parameters");
    size_t column_count = turnlink_count_names_(description->agents);
    size_t parameter_count = turnlink_count_parameters_(description);
    int controlled_index = turnlink_find_name_(description->agents, "controlled");
    for (size_t i = 0; i < parameter_count; i++) {
        const char *name = description->parameters[i].name;
        const msgpack_object *column = turnlink_get_value_(parameter_columns, name);
        for (size_t agent = 0, row = 0; agent < agent_count; agent++) {
            if (controlled_index >= 0 && agents[agent * column_count + (size_t)controlled_index] == 0) continue;
            if (!turnlink_read_number_(column, row++, &parameters[agent * parameter_count + i]))
                return turnlink_set_error_(client, "the learner at %s sent too few values for the parameter '%s'; "
                                                   "expected one per controlled agent", client->endpoint, name);
        }
    }
    return 0;
}

/* Ends the current episode. `outcomes` follows the description's order; NAN marks a missing outcome.
 * Returns 0 on success. */
static inline int turnlink_finish(turnlink *client, const double *outcomes) {
    if (client->error[0]) return -1;
    turnlink_begin_message_(client, "turn", 1);
    msgpack_pack_map(turnlink_pack_key_(client, "ended"), 2);
    turnlink_pack_single_row_column_(client, "episode", client->episode_id);
    turnlink_pack_table_(client, "outcomes", client->description->outcomes, outcomes, 1);
    return turnlink_send_request_(client);
}

/* Like turnlink_finish, but also sends the final state, in the format of turnlink_decide. It is used for replays and
 * the final rewards. */
static inline int turnlink_finish_with_state(turnlink *client, const double *outcomes, const double *world,
                                             size_t agent_count, const double *agents) {
    if (client->error[0]) return -1;
    turnlink_begin_message_(client, "turn", 1);
    msgpack_pack_map(turnlink_pack_key_(client, "ended"), 5);
    turnlink_pack_state_(client, world, agent_count, agents);
    turnlink_pack_table_(client, "outcomes", client->description->outcomes, outcomes, 1);
    return turnlink_send_request_(client);
}

/* Closes the connection and frees its resources. client->error remains valid. */
static inline void turnlink_close(turnlink *client) {
    zmq_socket_monitor(client->socket, NULL, 0);
    zmq_close(client->socket);
    zmq_close(client->monitor);
    zmq_msg_close(&client->reply_frame);
    zmq_ctx_term(client->context);
    msgpack_unpacked_destroy(&client->reply);
    msgpack_sbuffer_destroy(&client->send_buffer);
    free(client->factor_values);
    free(client->is_factor_set);
}

#endif
