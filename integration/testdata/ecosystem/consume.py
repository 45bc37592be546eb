"""Drives psycopg2's replication API. The arguments are a connection string, a slot, and one of:

    create PLUGIN | create-physical | drop
    logical COMMITS     prints and confirms that many transactions of pgoutput
    text COMMITS        the same for test_decoding
    physical FROM TO    prints a digest of that WAL, and confirms it
"""
import hashlib
import sys

import psycopg2
import psycopg2.extras

dsn, slot, command, *args = sys.argv[1:]


def transactions(cursor, left, is_commit):
    def consume(message):
        nonlocal left
        print(f"{message.data_start:X} {message.payload!r}")
        if is_commit(message.payload):
            message.cursor.send_feedback(flush_lsn=message.data_start, force=True)
            left -= 1
        if left == 0:
            raise psycopg2.extras.StopReplication()

    cursor.consume_stream(consume)


def wal(cursor, start, end):
    digest = hashlib.sha256()

    def consume(message):
        digest.update(message.payload[: end - message.data_start])
        if message.data_start + message.data_size >= end:
            print("WAL", digest.hexdigest())
            message.cursor.send_feedback(write_lsn=end, flush_lsn=end, force=True)
            raise psycopg2.extras.StopReplication()

    cursor.start_replication(slot_name=slot, start_lsn=start)
    cursor.consume_stream(consume)


if "physical" in command:
    connection = psycopg2.connect(dsn, connection_factory=psycopg2.extras.PhysicalReplicationConnection)
else:
    connection = psycopg2.connect(dsn, connection_factory=psycopg2.extras.LogicalReplicationConnection)
cursor = connection.cursor()
try:
    if command == "create":
        cursor.create_replication_slot(slot, output_plugin=args[0])
    elif command == "create-physical":
        cursor.create_replication_slot(slot)
    elif command == "drop":
        cursor.drop_replication_slot(slot)
    elif command == "logical":
        cursor.start_replication(slot_name=slot, options={"proto_version": "1", "publication_names": "p"})
        transactions(cursor, int(args[0]), lambda payload: payload.startswith(b"C"))
    elif command == "text":
        cursor.start_replication(slot_name=slot, decode=True, options={"skip-empty-xacts": "1"})
        transactions(cursor, int(args[0]), lambda payload: payload.startswith("COMMIT"))
    elif command == "physical":
        wal(cursor, int(args[0]), int(args[1]))
    else:
        sys.exit(f"unknown command {command}")
except psycopg2.extras.StopReplication:
    pass
except psycopg2.Error as error:
    print(type(error).__name__, error.diag.message_primary.replace(slot, "SLOT"))
connection.close()
