// Demo starts a throw-away primary, a relay, a standby and two subscribers. It shows rows
// arriving, and the delayed subscriber undoing a DELETE.
package main

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

func main() {
	// An interrupt also reaches the servers. The demo then fails, and cleans up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGPIPE)
	fmt.Println("Building walrelay and looking for PostgreSQL.")
	site, err := harness.NewSite()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	s := &stage{}
	s.run(func() { perform(site.NewWorld(s)) })
	for _, cleanup := range slices.Backward(s.cleanups) {
		s.run(cleanup)
	}
	if err := site.Close(); err != nil {
		s.Errorf("%v", err)
	}
	if s.failed {
		os.Exit(1)
	}
	fmt.Println("\nEverything is stopped and removed.")
}

func perform(w *harness.World) {
	primary := w.Publisher()
	fmt.Printf("\nA PostgreSQL %d primary runs on %s.\n", w.Version, harness.Address(primary))
	relay := w.Relay(primary)
	fmt.Printf("The relay streams from it, and listens on %s.\n", harness.Address(relay))
	standby := w.Standby(relay, "standby1", "hot_standby_feedback = on")
	fmt.Printf("A standby, made by pg_basebackup -R -C -S standby1 against the relay, runs on %s.\n",
		harness.Address(standby))
	subscriber := w.Subscriber(relay, "subscriber1")
	fmt.Printf("A subscriber, made by CREATE SUBSCRIPTION subscriber1 against the relay, runs on %s.\n\n",
		harness.Address(subscriber))
	counts := func() string {
		const count = "SELECT count(*) FROM t"
		return fmt.Sprintf("the standby has %s, and the subscriber %s", standby.Exec(count), subscriber.Exec(count))
	}

	for range 3 {
		end := primary.Insert(10_000)
		standby.AwaitEqual(primary)
		subscriber.AwaitEqual(primary)
		fmt.Printf("Inserted 10000 rows on the primary; %s.\n", counts())
		relay.AwaitSlot("standby1", "has reported", func(s admin.Slot) bool { return s.ReplayLSN >= end && s.Xmin != 0 })
	}
	fmt.Printf("\n$ walrelay status\n%s", relay.Run("status"))

	rescue(primary, relay, subscriber, w.Subscriber(relay, "delayed"))

	standby.Stop()
	subscriber.Stop()
	end := primary.Insert(10_000)
	relay.AwaitDurable(end)
	relay.AwaitFed(end)
	primary.Kill()
	fmt.Println("\nStopped both, inserted 10000 more rows, and killed the primary.")
	for _, server := range []*harness.Server{standby, subscriber} {
		server.Start()
		server.Await("SELECT count(*) FROM t", "40100")
	}
	fmt.Printf("After their restart they got the rows from the relay: %s.\n", counts())
}

// rescue undoes a DELETE with the help of a delayed subscriber.
func rescue(primary *harness.Server, relay *harness.Relay, live, delayed *harness.Server) {
	const count = "SELECT count(*) FROM t"
	run := func(args ...string) { fmt.Printf("\n$ walrelay %s\n%s", strings.Join(args, " "), relay.Run(args...)) }
	fmt.Printf("\nA second subscriber, delayed, runs on %s.\n", harness.Address(delayed))
	run("slot", "set", "delayed", "--delay", "1h")
	primary.Insert(100)
	xid := primary.Commit("DELETE FROM t")
	relay.AwaitFed(primary.Flushed())
	live.AwaitEqual(primary)
	fmt.Printf("\nInserted 100 rows, and then ran DELETE FROM t by mistake. "+
		"The primary has %s rows, subscriber1 %s, and the delayed one %s.\n",
		primary.Exec(count), live.Exec(count), delayed.Exec(count))

	run("queue", "list", "delayed")
	run("queue", "stop-before", "delayed", "--xid", xid, "--catch-up")
	from := delayed.SuperConninfo()
	fmt.Printf("\n$ walrelay queue undo delayed --xid %s --from '%s' | psql\n", xid, from)
	primary.Psql(relay.Run("queue", "undo", "delayed", "--xid", xid, "--from", from))
	relay.AwaitFed(primary.Flushed())
	live.AwaitEqual(primary)
	fmt.Printf("\nThe primary has %s rows again, and subscriber1 %s.\n", primary.Exec(count), live.Exec(count))
	fmt.Println("The delayed one gets the DELETE and its undo in an hour.")
	run("slot", "resume", "delayed")
	run("audit")
}

// stage stands in for a test.
type stage struct {
	cleanups []func()
	failed   bool
}

// run gives step a goroutine of its own, which Fatalf ends.
func (s *stage) run(step func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		step()
	}()
	<-done
}

func (s *stage) Helper()                         {}
func (s *stage) Cleanup(cleanup func())          { s.cleanups = append(s.cleanups, cleanup) }
func (s *stage) Failed() bool                    { return s.failed }
func (s *stage) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (s *stage) Errorf(format string, args ...any) {
	s.failed = true
	s.Logf(format, args...)
}

func (s *stage) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}
