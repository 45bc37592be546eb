package resync

import (
	"context"
	"crypto/rand"
	"strings"
)

const probePrefix = "walrelay_probe_"

// probeQuery has the subscriber connect as its subscription does, under another application_name. It creates nothing,
// and returns why the connection failed. The connection string stays on that server, and out of its log.
const probeQuery = `BEGIN;
	DO $$ DECLARE conninfo text := subconninfo FROM pg_subscription WHERE oid = %d;
	BEGIN
		BEGIN
			SET LOCAL pg_stat_statements.track = none; SET LOCAL log_error_verbosity = terse;
		EXCEPTION WHEN insufficient_privilege THEN -- A hosted server may keep those to itself.
		END;
		conninfo := CASE
			WHEN conninfo !~ '^postgres(ql)?://' THEN conninfo || ' application_name=%[2]s connect_timeout=10'
			WHEN conninfo ~ '\?' THEN rtrim(conninfo, '&') || '&application_name=%[2]s&connect_timeout=10'
			ELSE conninfo || '?application_name=%[2]s&connect_timeout=10' END;
		BEGIN
			EXECUTE format('CREATE SUBSCRIPTION %[2]s CONNECTION %%L PUBLICATION %[2]s '
				'WITH (create_slot = false, enabled = false, copy_data = false, slot_name = NONE)', conninfo);
		EXCEPTION WHEN OTHERS THEN
			PERFORM set_config('walrelay.probe', SQLERRM, true);
		END;
	END $$;
	SELECT current_setting('walrelay.probe', true)`

// probe makes sure that the subscription's connection leads to this relay, and returns the database that it names. It
// is for a subscription that does not stream, and so cannot show a barrier's stamp.
func (j *job) probe(ctx context.Context) (database string, _ error) {
	name, arrived := probePrefix+strings.ToLower(rand.Text()), make(chan string, 1)
	j.mu.Lock()
	if j.probes == nil {
		j.probes = map[string]chan string{}
	}
	j.probes[name] = arrived
	j.mu.Unlock()
	defer j.Probed(name, "")

	failure, err := j.Subscriber.Value(ctx, probeQuery, j.sub.OID, name)
	if err == nil {
		err = j.Subscriber.Rollback(ctx)
	}
	if err != nil {
		return "", err
	}
	select {
	case database := <-arrived:
		return database, nil
	default:
	}
	detail := "That subscription's own connection does not lead to this relay."
	if failure != "" {
		detail += " It gives: " + strings.Join(strings.Fields(failure), " ")
	}
	return "", j.notItsSubscriber(detail).WithHint("If it should, use ALTER SUBSCRIPTION ... CONNECTION first.")
}

// Probed takes in a client's start-up, and reports whether that is a probe. Such a client is to be sent away.
func (r *Runner) Probed(applicationName, database string) bool {
	if !strings.HasPrefix(applicationName, probePrefix) {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if arrived := r.probes[applicationName]; arrived != nil {
		arrived <- database
		delete(r.probes, applicationName)
	}
	return true
}
