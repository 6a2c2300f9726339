"""The data types, wire format and socket options that the client and the server share."""
