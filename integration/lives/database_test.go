package lives

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// database is a superuser's connection that outlasts restarts of its server. It is for one goroutine.
// A new connection for each statement would take most of a history's time.
type database struct {
	w      *harness.World
	server harness.Endpoint
	name   string
	// prelude runs on each new connection.
	prelude string
	session *harness.Session
}

// try runs statements and returns the last one's rows. After an error, the next call connects anew.
func (d *database) try(sql string) (rows string, err error) {
	if d.session == nil {
		err = d.connect()
	}
	if err == nil {
		rows, err = d.session.Try(sql)
	}
	if err != nil {
		d.close()
	}
	return rows, err
}

func (d *database) connect() error {
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	defer cancel()
	conn, err := pgconn.Connect(ctx,
		fmt.Sprintf("host=127.0.0.1 port=%d user=%s dbname=%s sslmode=disable", d.server.Port(), harness.Superuser, d.name))
	if err != nil {
		return err
	}
	d.session = &harness.Session{Conn: conn}
	if d.prelude != "" {
		_, err = d.session.Try(d.prelude)
	}
	return err
}

// exec repeats statements until they succeed. They can meet a connection that a restart has
// ended, a relay that has not found its upstream again, or a deadlock with a writer or a worker.
func (d *database) exec(sql string) (rows string) {
	d.w.Eventually(func() (err error) {
		rows, err = d.try(sql)
		return err
	})
	return rows
}

// await waits until a query gives true.
func (d *database) await(query string) {
	d.w.Until(query, func() bool { return d.exec(query) == "t" })
}

func (d *database) close() {
	if d.session != nil {
		_ = d.session.Conn.Close(context.Background())
		d.session = nil
	}
}
