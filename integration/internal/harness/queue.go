package harness

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// Commit runs statements in one transaction, and returns its ID.
func (s *Server) Commit(sql string) (xid string) {
	s.w.t.Helper()
	return s.Exec(sql + "; SELECT pg_current_xact_id()")
}

// Psql runs a script in psql as the superuser, and returns its output. The script must succeed.
func (s *Server) Psql(script string) string {
	s.w.t.Helper()
	path := s.w.File("script.sql", script)
	s.w.Must(giveAway(path))
	args := []string{
		"--dbname", s.Exec("SELECT current_database()"), "--quiet", "--tuples-only", "--no-align",
		"--set", "ON_ERROR_STOP=1", "--file", path,
	}
	return s.w.Run("psql", append(s.ClientArgs(), args...)...)
}

// SuperConninfo returns a connection string that logs in to the server's database as the superuser.
func (s *Server) SuperConninfo() string {
	return fmt.Sprintf("host=127.0.0.1 port=%d user=%s dbname=%s", s.Port(), Superuser, cmp.Or(s.database, "postgres"))
}

// Shell runs a script in a directory, with walrelay for this relay and PostgreSQL's programs in its path. Each command
// must succeed. It returns the output.
func (r *Relay) Shell(dir, script string) string {
	r.w.t.Helper()
	cmd := command("/bin/sh", "-ec", `walrelay() { "$0" "$@"; }`+"\n"+script, r.w.relayProgram())
	cmd.Dir, cmd.Env = dir, append(cmd.Env, "WALRELAY_DATA_DIR="+r.Dir, "PATH="+r.w.binDir+":"+os.Getenv("PATH"))
	p := r.w.spawn(cmd, r.w.Path("shell.log"), syscall.SIGKILL)
	if status := p.Wait(); status != 0 {
		r.w.t.Fatalf("%s\nended with status %d: %s", script, status, p.Log())
	}
	return p.Log()
}

// Decode runs a walrelay command with --json, and returns its decoded output.
func Decode[T any](r *Relay, args ...string) (result T) {
	r.w.t.Helper()
	r.w.Must(json.Unmarshal([]byte(r.Run(append(args, "--json")...)), &result))
	return result
}

// Queue returns the transactions that walrelay queue list prints for a slot.
func (r *Relay) Queue(slot string, flags ...string) []admin.Transaction {
	r.w.t.Helper()
	return Decode[[]admin.Transaction](r, append([]string{"queue", "list", slot}, flags...)...)
}

// Refused runs a command that must fail with status 1, which is not that of a usage error. It returns the message.
func (r *Relay) Refused(args ...string) string {
	r.w.t.Helper()
	result := r.Try(args...)
	if result.Status != 1 {
		r.w.t.Fatalf("walrelay %s was not refused: %+v", strings.Join(args, " "), result)
	}
	return result.Stderr
}

// Crash kills the relay and starts it again.
func (r *Relay) Crash() {
	r.w.t.Helper()
	r.Kill()
	r.Start()
}

// AwaitGate waits until a slot's gate is in state, the transaction xid is the next at the gate, and the
// consumer has confirmed everything before that transaction.
func (r *Relay) AwaitGate(slot protocol.SlotName, state, xid string) admin.Slot {
	r.w.t.Helper()
	return r.AwaitSlot(slot, fmt.Sprintf("%s before %s", state, xid), func(s admin.Slot) bool {
		return s.Gate != nil && s.Gate.State == state && s.Gate.Next != nil && fmt.Sprint(s.Gate.Next.XID) == xid &&
			s.FlushLSN == s.Gate.Next.CommitLSN
	})
}

// Measurement has what a command cost. First is the time to its first line of output, and All the time to its end.
type Measurement struct {
	First, All time.Duration
	Lines      int
	PeakMemory uint64
}

// Measure runs a command that must succeed, and counts and discards its output. It first samples the memory
// after 50,000 lines, so PeakMemory is zero for a shorter output.
func (r *Relay) Measure(args ...string) Measurement {
	r.w.t.Helper()
	cmd := command(r.w.relayProgram(), append(args, "--data-dir", r.Dir)...)
	out, err := cmd.StdoutPipe()
	r.w.Must(err)
	start, m := time.Now(), Measurement{}
	r.w.Must(cmd.Start())
	for lines := bufio.NewScanner(out); lines.Scan(); m.Lines++ {
		if m.Lines == 0 {
			m.First = time.Since(start)
		}
		if m.Lines%100_000 == 50_000 {
			m.PeakMemory = r.w.PeakMemory(cmd.Process.Pid)
		}
	}
	r.w.Must(cmd.Wait())
	m.All = time.Since(start)
	return m
}
