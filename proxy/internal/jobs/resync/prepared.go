package resync

import (
	"context"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
)

// A prepared transaction that met a missing row on the subscriber has dropped its change. So a row that is mended while
// it is open is wrong again at its commit, and only a comparison after that shows it.

// preparedPatience is how long a table waits for the prepared transactions that have written to it.
const preparedPatience = time.Minute

// preparedQuery finds the transactions that a subscription has prepared, and the tables that they have locked.
const preparedQuery = `WITH held AS MATERIALIZED (SELECT * FROM pg_locks WHERE pid IS NULL)
	SELECT nspname AS schema, relname AS name, array_agg(DISTINCT gid) AS gids
	FROM pg_prepared_xacts p JOIN held own ON own.transactionid = p.transaction JOIN held l USING (virtualtransaction)
		JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = relnamespace
	WHERE p.database = current_database() AND gid ~ '^pg_gid_%d_\d+$' GROUP BY 1, 2`

// prepared returns the names of the subscription's prepared transactions, by the tables that they have written to.
func (s *resync) prepared(ctx context.Context) (map[protocol.QualifiedName][]string, error) {
	rows, err := tablediff.Records[struct {
		Schema, Name string
		GIDs         []string
	}](ctx, s.Subscriber, preparedQuery, s.sub.OID)
	byTable := map[protocol.QualifiedName][]string{}
	for _, row := range rows {
		byTable[protocol.QualifiedName{Schema: row.Schema, Name: row.Name}] = row.GIDs
	}
	return byTable, err
}

// awaitPrepared waits until some of a table's prepared transactions have all ended.
func (s *resync) awaitPrepared(ctx context.Context, table protocol.QualifiedName, gids []string) error {
	began := time.Now()
	return until(ctx, func() (bool, error) {
		open, err := s.prepared(ctx)
		i := slices.IndexFunc(gids, func(gid string) bool { return slices.Contains(open[table], gid) })
		if i < 0 {
			return true, err
		}
		if time.Since(began) > preparedPatience {
			return false, protocol.Errorf(protocol.ProgramLimitExceeded,
				"it may differ again when the prepared transaction %s commits; resync it after that", gids[i])
		}
		s.report("waiting for the prepared transaction %s to end", gids[i])
		return false, nil
	})
}
