package undo

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// maxFollowed is how many rows a past can keep track of. Each takes about 150 bytes of memory.
const maxFollowed = 5_000_000

// rowID is a digest of the values that identify a row.
type rowID [16]byte

// version says how a row differs from the subscriber's.
type version struct {
	// at is where the row's values are in the file.
	at int64
	// count is 1, or 0 for a deleted row. In a table without a key it is how many such rows have been added, less those
	// that were deleted.
	count int64
}

// past has the tables as they were at the change that is being looked at: the subscriber's rows, and over them the
// versions that the changes so far have made.
type past struct {
	subscriber *subscriber
	// normalizes says that the stream's values are not written as the subscriber writes them.
	normalizes bool
	file       *Stack
	versions   map[*table]map[rowID]version
	followed   int
	// emptied has the tables that have been truncated, so that the subscriber's rows no longer count.
	emptied map[*table]bool
}

func openPast(ctx context.Context, request Request, tables map[protocol.QualifiedName]*table) (_ *past, err error) {
	p := &past{normalizes: request.Plan.Binary, versions: map[*table]map[rowID]version{}, emptied: map[*table]bool{}}
	for _, t := range tables {
		p.versions[t] = map[rowID]version{}
	}
	if p.file, err = NewStack(); err != nil {
		return nil, err
	}
	if p.subscriber, err = openSubscriber(ctx, request, tables); err != nil {
		p.file.Close()
		return nil, err
	}
	return p, nil
}

func (p *past) close() {
	p.subscriber.Close()
	p.file.Close()
}

func (t *table) id(row Row) rowID {
	var key []byte
	for _, place := range t.key {
		key = appendValue(key, row[place].Value)
	}
	sum := sha256.Sum256(key)
	return rowID(sum[:len(rowID{})])
}

// appendValue appends a value's size plus one, or zero for NULL, and then its text.
func appendValue(dst []byte, value *string) []byte {
	if value == nil {
		return append(dst, 0)
	}
	return append(binary.AppendUvarint(dst, uint64(len(*value))+1), *value...)
}

// load prepares for some changes. It fetches the rows that they need and that no earlier change has touched.
func (p *past) load(ctx context.Context, batch []*change) error {
	if p.normalizes {
		if err := p.subscriber.normalize(ctx, batch); err != nil {
			return err
		}
	}
	needy := slices.DeleteFunc(slices.Clone(batch), func(c *change) bool {
		if !c.lacksOldValues() || p.emptied[c.table] {
			return true
		}
		_, known := p.versions[c.table][c.table.id(c.before)]
		return known
	})
	return p.subscriber.fetch(ctx, needy, func(t *table, row Row) error {
		if _, known := p.versions[t][t.id(row)]; known {
			return nil
		}
		return p.put(t, row, 1)
	})
}

// put sets a row's version.
func (p *past) put(t *table, row Row, count int64) (err error) {
	id, v := t.id(row), version{count: count}
	if _, known := p.versions[t][id]; !known {
		p.followed++
	}
	if p.followed > maxFollowed {
		return protocol.Errorf(protocol.ProgramLimitExceeded, "an undo with --from can follow at most %d rows", maxFollowed)
	}
	if count > 0 {
		var data []byte
		for _, column := range row {
			data = appendValue(data, column.Value)
		}
		v.at, err = p.file.Push(data)
	}
	p.versions[t][id] = v
	return err
}

var errSpoiled = errors.New("a temporary file does not have what was written to it")

func (p *past) read(t *table, v version) (Row, error) {
	data, err := p.file.At(v.at)
	if err != nil {
		return nil, err
	}
	row := make(Row, len(t.Columns))
	for i := range row {
		size, n := binary.Uvarint(data)
		if n <= 0 || size > uint64(len(data)-n)+1 {
			return nil, errSpoiled
		}
		row[i].Name, data = t.Columns[i].Name, data[n:]
		if size > 0 {
			row[i].Value, data = new(string(data[:size-1])), data[size-1:]
		}
	}
	return row, nil
}

// row returns the whole row before a change that load has been given.
func (p *past) row(c *change) (Row, error) {
	v := p.versions[c.table][c.table.id(c.before)]
	if v.count == 0 {
		return nil, differs(c.table, fmt.Sprintf("lacks the row that change %d of %s is to", c.Row.Row, c.Ref))
	}
	return p.read(c.table, v)
}

func differs(t *table, how string) error {
	return feedback.CannotUndo(t.Name, "the subscriber %s", how).
		WithDetail("So its table was not equal to the primary's, and its other rows may be wrong too.")
}

// apply makes a change. Its row after must be whole.
func (p *past) apply(c *change) (err error) {
	t := c.table
	switch {
	case t.keyless() && !t.truncates: // Nothing is going to ask for its rows.
		return nil
	case t.keyless():
		return errors.Join(p.add(t, c.before, -1), p.add(t, c.after, 1))
	case c.before == nil:
	case t.truncates:
		err = p.put(t, c.before, 0)
	default: // No change is to a row that is gone, so it can be forgotten.
		p.followed -= len(p.versions[t])
		delete(p.versions[t], t.id(c.before))
		p.followed += len(p.versions[t])
	}
	if err != nil || c.after == nil {
		return err
	}
	return p.put(t, c.after, 1)
}

// add counts a row, unless it is nil, in a table without a key.
func (p *past) add(t *table, row Row, count int64) error {
	if row == nil {
		return nil
	}
	return p.put(t, row, p.versions[t][t.id(row)].count+count)
}

// empty truncates a table.
func (p *past) empty(t *table) {
	p.followed -= len(p.versions[t])
	p.versions[t], p.emptied[t] = map[rowID]version{}, true
}

// each visits all rows of a table, which must then be emptied.
func (p *past) each(ctx context.Context, t *table, visit func(Row) error) error {
	versions := p.versions[t]
	if !p.emptied[t] {
		err := p.subscriber.each(ctx, t, func(row Row) error {
			id := t.id(row)
			switch v, changed := versions[id]; {
			case t.keyless() && v.count < 0:
				versions[id] = version{count: v.count + 1}
			case t.keyless() || !changed:
				return visit(row)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	for _, v := range slices.SortedFunc(maps.Values(versions), func(a, b version) int { return int(a.at - b.at) }) {
		if v.count < 0 {
			return differs(t, "lacks a row that was deleted before the TRUNCATE")
		}
		for range v.count {
			row, err := p.read(t, v)
			if err == nil {
				err = visit(row)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
