// Drives pg-logical-replication. The arguments are HOST, PORT, a slot, its plugin, and a number of transactions.
// The program prints those, and ends once the slot has the library's own acknowledgement of the last.
import pg from 'pg';
import { LogicalReplicationService, PgoutputPlugin, Wal2JsonPlugin } from 'pg-logical-replication';

const [host, port, slot, pluginName, count] = process.argv.slice(2);
const settings = { host, port: Number(port), user: 'replicator', database: 'postgres' };
const plugin = pluginName === 'wal2json'
  ? new Wal2JsonPlugin({})
  : new PgoutputPlugin({ protoVersion: 1, publicationNames: ['p'], messages: true });

const service = new LogicalReplicationService(settings, { acknowledge: { auto: true, timeoutSeconds: 0 } });
service.on('heartbeat', (lsn, time, mustAnswer) => mustAnswer && service.acknowledge(lsn));

let left = Number(count);
const last = await new Promise((resolve, reject) => {
  service.on('error', reject);
  service.on('data', (lsn, message) => {
    console.log(lsn, JSON.stringify(message, (key, value) => (typeof value === 'bigint' ? String(value) : value)));
    if ((pluginName === 'wal2json' || message.tag === 'commit') && --left === 0) {
      resolve(lsn);
    }
  });
  service.subscribe(plugin, slot).catch(reject);
});

const sql = new pg.Client(settings);
await sql.connect();
const confirmed = 'SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = $1 AND confirmed_flush_lsn > $2';
let rows = [];
while (rows.length === 0) {
  ({ rows } = await sql.query(confirmed, [slot, last]));
}
console.log('confirmed', rows[0].confirmed_flush_lsn);
await Promise.all([sql.end(), service.destroy()]);
