import java.nio.ByteBuffer;
import java.security.MessageDigest;
import java.sql.Connection;
import java.sql.DriverManager;
import java.util.HexFormat;
import java.util.Properties;

import org.postgresql.PGConnection;
import org.postgresql.PGProperty;
import org.postgresql.replication.LogSequenceNumber;
import org.postgresql.replication.PGReplicationConnection;
import org.postgresql.replication.PGReplicationStream;

/**
 * Drives pgjdbc's replication API. The arguments are HOST:PORT, a slot, and one of:
 *
 * <pre>
 * create-logical | create-physical | drop
 * logical COMMITS    prints and confirms that many transactions
 * physical FROM TO   prints a digest of that WAL, and confirms it
 * </pre>
 */
public class Consume {
    public static void main(String[] args) throws Exception {
        String address = args[0], slot = args[1], password = System.getenv("PGPASSWORD");

        Properties settings = new Properties();
        PGProperty.USER.set(settings, "replicator");
        PGProperty.PASSWORD.set(settings, password);
        PGProperty.REPLICATION.set(settings, "database");
        PGProperty.ASSUME_MIN_SERVER_VERSION.set(settings, "14");
        PGProperty.PREFER_QUERY_MODE.set(settings, "simple");
        Connection connection = DriverManager.getConnection("jdbc:postgresql://" + address + "/postgres", settings);
        PGReplicationConnection api = connection.unwrap(PGConnection.class).getReplicationAPI();

        try (connection) {
            switch (args[2]) {
                case "create-logical" ->
                    api.createReplicationSlot().logical().withSlotName(slot).withOutputPlugin("pgoutput").make();
                case "create-physical" -> api.createReplicationSlot().physical().withSlotName(slot).make();
                case "drop" -> api.dropReplicationSlot(slot);
                case "logical" -> logical(api, slot, Integer.parseInt(args[3]));
                case "physical" -> physical(api, slot, LogSequenceNumber.valueOf(args[3]), LogSequenceNumber.valueOf(args[4]));
                default -> throw new IllegalArgumentException(args[2]);
            }
        }
    }

    static void logical(PGReplicationConnection api, String slot, int commits) throws Exception {
        PGReplicationStream stream = api.replicationStream().logical().withSlotName(slot)
            .withSlotOption("proto_version", 1).withSlotOption("publication_names", "p").start();
        while (commits > 0) {
            ByteBuffer message = stream.read();
            byte[] bytes = new byte[message.remaining()];
            message.get(bytes);
            System.out.println((char) bytes[0] + " " + stream.getLastReceiveLSN().asString() + " " + HexFormat.of().formatHex(bytes));
            if (bytes[0] == 'C') {
                commits--;
            }
        }
        confirm(stream, stream.getLastReceiveLSN());
    }

    static void physical(PGReplicationConnection api, String slot, LogSequenceNumber from, LogSequenceNumber to) throws Exception {
        PGReplicationStream stream = api.replicationStream().physical().withSlotName(slot).withStartPosition(from).start();
        MessageDigest digest = MessageDigest.getInstance("SHA-256");
        for (long left = to.asLong() - from.asLong(); left > 0; ) {
            ByteBuffer wal = stream.read();
            int size = (int) Math.min(left, wal.remaining());
            digest.update(wal.slice(wal.position(), size));
            left -= size;
        }
        System.out.println("WAL " + HexFormat.of().formatHex(digest.digest()));
        confirm(stream, to);
    }

    static void confirm(PGReplicationStream stream, LogSequenceNumber position) throws Exception {
        stream.setFlushedLSN(position);
        stream.setAppliedLSN(position);
        stream.forceUpdateStatus();
        stream.close();
    }
}
