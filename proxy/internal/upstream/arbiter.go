package upstream

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// The commands in this file are those by which the primary decides between the two relays of a pair. Unless one says
// otherwise, its connection must be from DialArbiter.

const (
	// ForPresence is for the session by which the primary shows that a first relay is alive.
	ForPresence Purpose = "_first"
	// ForTakeover is for the session in which a mirror takes over.
	ForTakeover Purpose = "_takeover"
	// ForPair is for any other session about a pair.
	ForPair Purpose = "_pair"

	// ArbiterIdle is the silence after which either end gives such a session up. So the session of a relay that is
	// frozen or cut off goes soon, whatever the primary's own timeouts.
	ArbiterIdle = 2 * time.Second
	// arbiterLogin is how long its login may take.
	arbiterLogin = 5 * time.Second

	fenceSuffix, permitSuffix = "_g", "_m"
)

// FenceSlot returns the name of a generation's fence.
func (d *Dialer) FenceSlot(generation uint32) protocol.SlotName {
	return protocol.SlotName(fmt.Sprint(d.name, fenceSuffix, generation))
}

// PermitSlot returns the name of a permit's slot. That of the number zero is the lock under which a pair is founded.
func (d *Dialer) PermitSlot(number uint32) protocol.SlotName {
	return protocol.SlotName(fmt.Sprint(d.name, permitSuffix, number))
}

// IsMarker reports whether a name is a fence's or a permit's. Such a slot holds nothing back.
func (d *Dialer) IsMarker(name protocol.SlotName) bool {
	_, fence := d.numberIn(name, fenceSuffix)
	_, permit := d.numberIn(name, permitSuffix)
	return fence || permit
}

func (d *Dialer) numberIn(name protocol.SlotName, suffix string) (number uint32, found bool) {
	digits, found := strings.CutPrefix(string(name), string(d.name)+suffix)
	parsed, err := strconv.ParseUint(digits, 10, 32)
	return uint32(parsed), found && err == nil
}

// DialArbiter opens a session that takes replication commands and SQL, and that ends after ArbiterIdle without one.
func (d *Dialer) DialArbiter(ctx context.Context, purpose Purpose) (*Conn, error) {
	login, cancel := context.WithTimeout(ctx, arbiterLogin)
	defer cancel()
	conn, err := d.To(Target{Mode: Logical, Settings: map[string]string{
		"search_path": "", "idle_session_timeout": fmt.Sprint(ArbiterIdle.Milliseconds()),
	}}).Dial(login, purpose)
	if err != nil {
		return nil, err
	}
	conn.Detach()
	conn.unbind = conn.BindReads(ctx, ArbiterIdle)
	return conn, nil
}

// Arbiter returns what the server shows of the relay's pair, without the timeline. A connection ForControl in Logical
// mode will do.
func (c *Conn) Arbiter() (arbiter feedback.Arbiter, err error) {
	names, err := c.OwnSlots()
	for _, name := range names {
		generation, fence := c.dialer.numberIn(name, fenceSuffix)
		number, permit := c.dialer.numberIn(name, permitSuffix)
		switch {
		case fence:
			arbiter.Fences = append(arbiter.Fences, generation)
		case !permit:
			arbiter.Used = true
		case number != 0:
			arbiter.Permits = append(arbiter.Permits, number)
		}
	}
	return arbiter, err
}

// sessionsFor returns SQL for the other walsenders that a relay of this name has for a purpose. Only a role with
// REPLICATION can have one, and any role can see it.
func (c *Conn) sessionsFor(purpose Purpose) string {
	return fmt.Sprintf("FROM pg_catalog.pg_stat_replication WHERE application_name = '%s%s' AND pid <> pg_backend_pid()",
		c.dialer.name, purpose)
}

// SeesFirst reports whether the server has a first relay's session ForPresence.
func (c *Conn) SeesFirst() (bool, error) {
	result, err := c.queryRow("SELECT EXISTS (SELECT "+c.sessionsFor(ForPresence)+")", 1)
	return err == nil && result[0] == "t", err
}

// TakeOver trades a permit for a generation's fence, unless the server sees the first relay. It reports whether it has.
// The connection must be ForTakeover. After an error the outcome is not known.
func (c *Conn) TakeOver(permit, generation uint32) (done bool, err error) {
	rows, err := c.Query(fmt.Sprintf(
		"WITH taken AS MATERIALIZED (SELECT pg_drop_replication_slot('%s') WHERE NOT EXISTS (SELECT %s)) "+
			"SELECT pg_create_physical_replication_slot('%s') FROM taken",
		c.dialer.PermitSlot(permit), c.sessionsFor(ForPresence), c.dialer.FenceSlot(generation)))
	return err == nil && len(rows) == 1, unlessMissing(err)
}

// EndTakeovers ends the other sessions ForTakeover. Once it has succeeded, a TakeOver that has dropped its permit has
// either created its fence or never will.
func (c *Conn) EndTakeovers() error {
	sessions := c.sessionsFor(ForTakeover)
	if _, err := c.exec("SELECT pg_terminate_backend(pid, 1000) " + sessions); err != nil {
		return err
	}
	result, err := c.queryRow("SELECT count(*) "+sessions, 1)
	if err == nil && result[0] != "0" {
		return protocol.Errorf(protocol.ObjectInUse, "a mirror is taking over just now")
	}
	return err
}

// LockFounding takes the lock under which an empty relay finds out whether it is the first of its pair. The lock lasts
// until the session ends, or has an error.
func (c *Conn) LockFounding() error {
	_, err := c.exec("CREATE_REPLICATION_SLOT " + c.dialer.PermitSlot(0).Quoted() + " TEMPORARY PHYSICAL")
	return err
}
