//go:build torture

package torture

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// pollCard returns the fault in which a guest reads its adopted slot in SQL until the audit. It peeks at a range, and
// then gets that range only to discard it.
func (c *cluster) pollCard() card {
	return card{kind: "poller", target: "until the audit", holds: newSlots, inject: func(*rand.Rand) func() {
		c.guestsMade++
		staying, leave := context.WithCancel(c.ctx)
		g := &guest{
			tap:   &tap{cluster: c, slot: fmt.Sprint("guest", c.guestsMade), path: consumerPath, logical: true},
			leave: leave, gone: make(chan struct{}),
		}
		c.guests = append(c.guests, g)
		dirs := []string{c.pair[0].Dir, c.pair[1].Dir}
		c.background.Go(func() {
			defer close(g.gone)
			g.create(c.primaryConninfo)
			g.adopt(dirs)
			retry(staying, func() error {
				err := g.poll(staying)
				g.update(func() { g.problem = err })
				return err
			})
			g.drop()
		})
		return nil
	}}
}

// poll reads and checks the slot's changes on one connection, until that fails.
func (t *tap) poll(ctx context.Context) error {
	const call = " FROM pg_logical_slot_%s_binary_changes('%s', %s, " +
		"'proto_version', '1', 'publication_names', 'p', 'messages', 'true')"
	session, hangUp, err := connect(ctx, t.conninfo(t.path))
	if err != nil {
		return err
	}
	defer hangUp()
	for ; ; nap(ctx, 200*time.Millisecond) {
		_ = session.Conn.Conn().SetDeadline(time.Now().Add(2 * timeout))
		rows, err := session.Try(fmt.Sprintf("SELECT lsn, encode(data, 'hex')"+call, "peek", t.slot, "NULL, 5000"))
		if err != nil {
			return err
		}
		end, err := t.takeRows(rows)
		if err != nil {
			t.broken(sameStream, "%s: %v", t.slot, err)
			return err
		}
		if end == 0 {
			continue
		}
		discard := fmt.Sprintf("SELECT count(*)"+call, "get", t.slot, fmt.Sprintf("'%s', NULL", end))
		if _, err := session.Try(discard); err != nil {
			return err
		}
	}
}

// takeRows collects the transactions among a peek's rows, and returns the end of the last. It passes over those that a
// failed get or a crash has left in the slot.
func (t *tap) takeRows(rows string) (end protocol.LSN, err error) {
	a := newAssembler()
	for line := range strings.Lines(rows) {
		position, encoded, _ := strings.Cut(strings.TrimSpace(line), "|")
		lsn, unparsed := protocol.ParseLSN(position)
		data, undecoded := hex.DecodeString(encoded)
		if err := errors.Join(unparsed, undecoded); err != nil {
			return 0, err
		}
		got, err := a.add(lsn, data)
		if err != nil {
			return 0, err
		}
		if got == nil {
			continue
		}
		end = got.end
		if got.commit >= t.pos {
			t.update(func() { t.pos, t.got = got.end, append(t.got, *got) })
		}
	}
	return end, nil
}
