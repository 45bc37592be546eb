//go:build torture

package torture

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"hash/fnv"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"

	"github.com/walrelay/walrelay/protocol"
)

// transaction is a committed transaction as a consumer sees it: its positions, its time and a digest of its messages.
type transaction struct {
	commit, end protocol.LSN
	at          time.Time
	digest      uint64
}

func (t transaction) String() string {
	return fmt.Sprintf("the commit at %s to %s, digest %x", t.commit, t.end, t.digest)
}

// folder folds one connection's messages into transactions.
type folder interface {
	// add takes in one message. It returns the transaction if the message is its commit, and otherwise nil.
	add(lsn protocol.LSN, data []byte) (*transaction, error)
	inTransaction() bool
}

// decoding is an output plugin as the taps use it.
type decoding struct {
	// reference is the slot on the primary that they must match.
	plugin, reference string
	// options are names and values in turn.
	options   []string
	newFolder func() folder
}

var (
	pgoutput = &decoding{
		plugin: "pgoutput", reference: "reference", newFolder: newAssembler,
		options: []string{"proto_version", "1", "publication_names", "p", "messages", "true"},
	}
	testDecoding = &decoding{
		plugin: "test_decoding", reference: "text_reference", newFolder: newTextAssembler,
		options: []string{"skip-empty-xacts", "1"},
	}
)

// evidence returns the reference that a logical tap must match.
func (t *tap) evidence() *reference {
	if t.text {
		return t.textReference
	}
	return cmp.Or(t.own, t.reference)
}

// assembler is the folder of pgoutput's messages. Each change is hashed with its table's current
// definition, so it does not matter where a stream repeats definitions.
type assembler struct {
	open    bool
	sum     hash.Hash64
	types   []byte
	defined map[uint32][]byte
}

func newAssembler() folder { return &assembler{sum: fnv.New64a(), defined: map[uint32][]byte{}} }

func (a *assembler) inTransaction() bool { return a.open }

func (a *assembler) add(lsn protocol.LSN, data []byte) (*transaction, error) {
	kind := pglogrepl.MessageType(data[0])
	if kind == pglogrepl.MessageTypeStreamAbort { // PostgreSQL 18 sends stray ones.
		return nil, nil
	}
	if a.open == (kind == pglogrepl.MessageTypeBegin) {
		return nil, fmt.Errorf("a message %q out of order at %s", data[0], lsn)
	}
	a.open = kind != pglogrepl.MessageTypeCommit
	var tables []byte
	switch kind {
	case pglogrepl.MessageTypeBegin:
		a.sum.Reset()
		lsn = 0 // The SQL functions give a Begin an LSN, and a stream need not.
	case pglogrepl.MessageTypeType:
		a.types = append(a.types, data...)
		return nil, nil
	case pglogrepl.MessageTypeRelation:
		a.defined[binary.BigEndian.Uint32(data[1:])], a.types = append(a.types, data...), nil
		return nil, nil
	case pglogrepl.MessageTypeInsert, pglogrepl.MessageTypeUpdate, pglogrepl.MessageTypeDelete:
		tables = data[1:5]
	case pglogrepl.MessageTypeTruncate:
		tables = data[6:]
	default:
	}
	for id := range slices.Chunk(tables, 4) {
		definition := a.defined[binary.BigEndian.Uint32(id)]
		if definition == nil {
			return nil, fmt.Errorf("a change at %s to a table that was not defined", lsn)
		}
		a.sum.Write(definition)
	}
	a.sum.Write(binary.BigEndian.AppendUint64(nil, uint64(lsn)))
	a.sum.Write(data)
	if a.open {
		return nil, nil
	}
	var m pglogrepl.CommitMessage
	err := m.Decode(data[1:])
	return &transaction{
		commit: protocol.LSN(m.CommitLSN), end: protocol.LSN(m.TransactionEndLSN), at: m.CommitTime, digest: a.sum.Sum64(),
	}, err
}

// changeReader collects transactions, and checks their order and their delay.
type changeReader struct {
	*tap
	folder
	// passed is the highest position that a keepalive has claimed.
	passed protocol.LSN
}

func (t *tap) startChanges() (reader, string) {
	var options []string
	for option := range slices.Chunk(t.evidence().options, 2) {
		options = append(options, fmt.Sprintf(`"%s" '%s'`, option[0], option[1]))
	}
	r := &changeReader{tap: t, folder: t.evidence().newFolder()}
	if t.streams {
		options[0] = "proto_version '2', streaming 'on'"
		r.folder = &streamAssembler{folder: r.folder, open: map[uint32][]streamedMessage{}, commits: &t.streamed}
	}
	return r, fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (%s)", t.slot, t.pos, strings.Join(options, ", "))
}

func (r *changeReader) data(m pglogrepl.XLogData) (protocol.LSN, error) {
	got, err := r.add(protocol.LSN(m.WALStart), m.WALData)
	switch {
	case got == nil || err != nil:
		return 0, err
	case got.commit < r.pos:
		return 0, fmt.Errorf("got %s again, after all before %s", got, r.pos)
	case got.commit < r.passed:
		return 0, fmt.Errorf("got %s after a keepalive at %s", got, r.passed)
	case time.Since(got.at) < r.delay:
		return 0, fmt.Errorf("got %s after only %s", got, time.Since(got.at))
	}
	r.update(func() { r.pos, r.got = got.end, append(r.got, *got) })
	return got.end, nil
}

func (r *changeReader) keepalive(sent protocol.LSN) protocol.LSN {
	r.passed = max(r.passed, sent)
	if r.inTransaction() {
		return 0
	}
	return sent
}

// reference has the transactions of a slot on the primary itself, which the taps must match. Only the
// goroutine that injects faults uses it.
type reference struct {
	*decoding
	all      []transaction
	compared int
}

func (c *cluster) newReference(d *decoding) *reference {
	r := &reference{decoding: d}
	c.primary().Exec(r.creation())
	c.references = append(c.references, r)
	return r
}

// creation returns the query that creates the reference's slot. All but the first are copies, which need not
// wait for open transactions.
func (r *reference) creation() string {
	if r.decoding == pgoutput {
		return fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', '%s')", r.reference, r.plugin)
	}
	return fmt.Sprintf("SELECT pg_copy_logical_replication_slot('%s', '%s', false, '%s')",
		pgoutput.reference, r.reference, r.plugin)
}

// from returns the transactions that commit at or after pos.
func (r *reference) from(pos protocol.LSN) []transaction {
	return r.all[sort.Search(len(r.all), func(i int) bool { return r.all[i].commit >= pos }):]
}

func (r *reference) end() protocol.LSN {
	if len(r.all) == 0 {
		return 0
	}
	return r.all[len(r.all)-1].end
}

// readReference appends the reference slots' new transactions. It skips those that a slot repeats after a
// crash or a promotion.
func (c *cluster) readReference(references []*reference) {
	for _, r := range references {
		a := r.newFolder()
		changes := c.primary().Exec(fmt.Sprintf(
			"SELECT lsn, encode(data, 'hex') FROM pg_logical_slot_get_binary_changes('%s', NULL, NULL, '%s')",
			r.reference, strings.Join(r.options, "', '")))
		for line := range strings.Lines(changes) {
			position, encoded, _ := strings.Cut(strings.TrimSpace(line), "|")
			lsn, unparsed := protocol.ParseLSN(position)
			data, undecoded := hex.DecodeString(encoded)
			c.Must(errors.Join(unparsed, undecoded))
			got, err := a.add(lsn, data)
			c.Must(err)
			if got != nil && got.commit >= r.end() {
				r.all = append(r.all, *got)
			}
		}
	}
}

// compareChanges requires that the transactions which each tap got since the last call equal its reference's. It
// passes over the taps of other references than those given.
func (c *cluster) compareChanges(references ...*reference) {
	got := map[*tap][]transaction{}
	for _, t := range c.allTaps() {
		if slices.Contains(references, t.evidence()) {
			t.update(func() { got[t], t.got = t.got, nil })
		}
	}
	c.readReference(references)
	for t, theirs := range got {
		if len(theirs) == 0 {
			continue
		}
		r := t.evidence()
		want := r.from(t.checked)
		for i, one := range theirs {
			c.require(i < len(want), sameStream, "%s got %s, which the primary lacks", t.slot, one)
			c.require(one == want[i], sameStream, "%s got %s, and a direct slot %s", t.slot, one, want[i])
		}
		t.checked = theirs[len(theirs)-1].end
		r.compared += len(theirs)
	}
}
