package harness

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"github.com/jackc/pgx/v5/pgproto3"
)

// backUp stands in for pg_basebackup where that is missing, since an older one refuses a newer server. It takes a plain
// backup of a server without tablespaces into a new directory.
func (w *World) backUp(source Endpoint, dir string, withWAL bool) {
	w.t.Helper()
	c := w.connectAsTold(source)
	defer c.Close()
	c.Send(&pgproto3.Query{String: fmt.Sprintf("BASE_BACKUP (CHECKPOINT 'fast', WAIT false, WAL %t)", withWAL)})
	var archive bytes.Buffer
	for ready := false; !ready; {
		message, err := c.Frontend.Receive()
		w.Must(err)
		switch m := message.(type) {
		case *pgproto3.CopyData:
			if data, isData := bytes.CutPrefix(m.Data, []byte("d")); isData {
				archive.Write(data)
			}
		case *pgproto3.ErrorResponse:
			w.t.Fatalf("BASE_BACKUP: %s", m.Message)
		case *pgproto3.ReadyForQuery:
			ready = true
		}
	}
	w.Must(os.Mkdir(dir, 0o700))
	w.Must(giveAway(dir))
	unpack := unprivileged("tar", "--extract", "--directory", dir)
	unpack.Stdin = &archive
	if out, err := unpack.CombinedOutput(); err != nil {
		w.t.Fatalf("unpack a base backup: %v: %s", err, out)
	}
}

// backUpStandby is backUp for pg_basebackup --write-recovery-conf. Unless slot is empty, it also creates that slot.
func (w *World) backUpStandby(source Endpoint, dir, slot string) {
	w.t.Helper()
	if slot != "" {
		c := w.connectAsTold(source)
		c.Run("CREATE_REPLICATION_SLOT %s PHYSICAL (RESERVE_WAL)", slot)
		c.Close()
		if c.Error.Code != "" {
			w.t.Fatalf("create the slot %s: %s", slot, c.Error.Message)
		}
	}
	w.backUp(source, dir, true)
	(&Server{w: w, Dir: dir}).WriteFile("standby.signal", nil)
	w.appendTo(filepath.Join(dir, "postgresql.auto.conf"),
		fmt.Sprintf("\nprimary_conninfo = '%s'\nprimary_slot_name = '%s'", Conninfo(source), slot))
}

// connectAsTold is Connect, but an endpoint's own options may turn TLS on.
func (w *World) connectAsTold(e Endpoint) *Client {
	w.t.Helper()
	return w.Connect(e, Conninfo(e))
}
