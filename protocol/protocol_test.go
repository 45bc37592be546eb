package protocol

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func TestLSN(t *testing.T) {
	for text, want := range map[string]LSN{"0/0": 0, "16/B374D848": 0x16B374D848, "FFFFFFFF/FFFFFFFF": MaxLSN} {
		got, err := ParseLSN(text)
		if err != nil || got != want || got.String() != text {
			t.Errorf("%s: got %s, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "1", "1/", "/1", "1/2/3", "100000000/0", "-1/0", "0x1/0", " 1/0"} {
		if got, err := ParseLSN(text); err == nil {
			t.Errorf("%q was read as %s", text, got)
		}
	}
}

func TestSegmentFileNames(t *testing.T) {
	for size, want := range map[SegmentSize]string{
		1 << 20: "000000020000001600000B37", 16 << 20: "0000000200000016000000B3", 1 << 30: "000000020000001600000002",
	} {
		equal(t, "file name", size.FileName(2, 0x16B374D848), want)
	}
}

func TestCutWALEndsOnAPageOrAtTheEnd(t *testing.T) {
	for _, start := range []LSN{0, 1, 8191, 8192, 65535, 1<<32 - 8} {
		equal(t, "a message that fits", CutWAL(start, MaxWALPayload), MaxWALPayload)
		if n := CutWAL(start, MaxWALPayload+1); n <= 0 || n > MaxWALPayload || (start+LSN(n))%largestWALPage != 0 {
			t.Errorf("cut %d bytes at %s", n, start)
		}
	}
}

func TestHistory(t *testing.T) {
	// Timeline 5 came from a recovery to a point before timeline 3 began.
	const file = "1\t0/300\tno recovery target specified\n\n# note\n3\t0/200\tat restore point \"x\"\n"
	h, err := ParseHistory(5, []byte(file))
	if err != nil {
		t.Fatal(err)
	}
	equal(t, "history", h, History{{1, 0}, {3, 0x300}, {5, 0x200}})
	equal(t, "timelines", []TimelineID{h.At(0x1FF), h.At(0x200), h.At(0x300)}, []TimelineID{1, 5, 5})
	_, next, _ := h.Find(1)
	equal(t, "after timeline 1", next, Timeline{5, 0x200})
	_, next, _ = h.Find(5)
	equal(t, "after the tip", next, Timeline{0, MaxLSN})
	forks := []LSN{h.Fork(h), h.Fork(h[:2]), h.Fork(History{{1, 0}, {2, 0x100}}), h.Fork(History{{7, 0}})}
	equal(t, "forks", forks, []LSN{MaxLSN, 0x200, 0x100, 0})

	for _, content := range []string{"x\t0/1", "1", "1\t0", "2\t0/1\n1\t0/2", "5\t0/1"} {
		if h, err := ParseHistory(5, []byte(content)); err == nil {
			t.Errorf("%q was read as %v", content, h)
		}
	}
}

func TestParseCommand(t *testing.T) {
	for text, want := range map[string]Command{
		"SHOW a.\"B\";": Show{Name: "a.B"},
		`CREATE_REPLICATION_SLOT "s" TEMPORARY PHYSICAL RESERVE_WAL`: CreateSlot{
			Name: "s", Temporary: true, ReserveWAL: true,
		},
		`CREATE_REPLICATION_SLOT S PHYSICAL ( RESERVE_WAL)`:      CreateSlot{Name: "s", ReserveWAL: true},
		`CREATE_REPLICATION_SLOT s PHYSICAL (RESERVE_WAL 'off')`: CreateSlot{Name: "s"},
		`DROP_REPLICATION_SLOT "a""b" WAIT`:                      DropSlot{Name: `a"b`, Wait: true},
		"START_REPLICATION SLOT \"s\"\n1/a0 TIMELINE 7": StartPhysical{
			Slot: "s", Start: 1<<32 | 0xA0, Timeline: 7,
		},
		"START_REPLICATION PHYSICAL A/0": StartPhysical{Start: 10 << 32},
		`START_REPLICATION SLOT s LOGICAL 0/0 ("proto_version" 'it''s')`: StartLogical{
			Slot: "s", Options: []Option{{"proto_version", "it's", true}},
		},
		"BASE_BACKUP ( LABEL 'x', WAIT 0)": BaseBackup{},
		"start_replication 0/0":            SQL{},
		"SHOWER":                           SQL{},
	} {
		got, err := ParseCommand(text)
		equal(t, text, got, want)
		equal(t, text, err, nil)
	}
	for _, text := range []string{
		`SHOW "open`, "SHOW a; SHOW b", "TIMELINE_HISTORY 4294967296", "START_REPLICATION 100000000/0",
		"READ_REPLICATION_SLOT",
	} {
		_, err := ParseCommand(text)
		equal(t, text, CodeOf(err), SyntaxError)
	}
}

func FuzzParseCommand(f *testing.F) {
	f.Add(`CREATE_REPLICATION_SLOT "s" LOGICAL p (a 'b', c 1)`)
	for _, text := range []string{
		"START_REPLICATION SLOT s 0/0 TIMELINE 1;", `START_REPLICATION SLOT s LOGICAL A/0 ("a" 'it''s', b)`,
		"IDENTIFY_SYSTEM", `SHOW a."B"`,
		"CREATE_REPLICATION_SLOT s TEMPORARY PHYSICAL (RESERVE_WAL 'off')",
		"CREATE_REPLICATION_SLOT s LOGICAL p USE_SNAPSHOT TWO_PHASE",
		"ALTER_REPLICATION_SLOT s (failover true)", "DROP_REPLICATION_SLOT s WAIT", "TIMELINE_HISTORY 2",
		"UPLOAD_MANIFEST", "BASE_BACKUP (WAIT 0)",
	} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		command, err := ParseCommand(text)
		if (command == nil) == (err == nil) || err != nil && CodeOf(err) == "" {
			t.Errorf("got %v, %v", command, err)
		}
		// Whatever a name contains, quoting keeps it one name.
		if name := SlotName(text); len(name) <= maxNameLen {
			command, _ := ParseCommand("READ_REPLICATION_SLOT " + name.Quoted())
			equal[Command](t, "a quoted name", command, ReadSlot{Name: name})
		}
	})
}

func TestReaderLosesNothingToTimeouts(t *testing.T) {
	var (
		stream []byte
		want   []Message
	)
	for _, n := range []int{0, 1, 11, 12, 100, 3, 1000, 0} {
		m := Message{Type: MsgCopyData, Body: bytes.Repeat([]byte{byte(n)}, n)}
		stream, want = m.Append(stream), append(want, m)
	}
	r := NewReader(&interrupted{Reader: iotest.HalfReader(bytes.NewReader(stream))}, 16, 1000)
	for i := 0; i < len(want); {
		if got, err := r.Next(); !errors.Is(err, iotest.ErrTimeout) {
			equal(t, "message", got, want[i])
			r.Unread()
			got, _ = r.Next()
			equal(t, "message again", got, want[i])
			i++
		}
	}
}

// interrupted times out before every read.
type interrupted struct {
	io.Reader
	failed bool
}

func (r *interrupted) Read(p []byte) (int, error) {
	r.failed = !r.failed
	if r.failed {
		return 0, iotest.ErrTimeout
	}
	return r.Reader.Read(p)
}

func FuzzReader(f *testing.F) {
	startup := &pgproto3.StartupMessage{ProtocolVersion: 3 << 16, Parameters: map[string]string{"user": "u"}}
	f.Add(Append(nil, startup, &pgproto3.Query{String: "x"}))
	f.Add([]byte("\x00\x00\x00\x08\x04\xd2\x16\x2fQ\x00\x0f\xff\xff"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		r := NewReader(bytes.NewReader(stream), 8, 1<<20)
		_, err := r.NextStartup()
		for rest := stream; err == nil; {
			if len(rest) == len(stream) {
				rest = rest[binary.BigEndian.Uint32(rest):]
			}
			var m Message
			m, err = r.Next()
			if err == nil {
				var found bool
				rest, found = bytes.CutPrefix(rest, m.Append(nil))
				if !found {
					t.Fatalf("got %+v from %x", m, rest)
				}
			}
		}
		if len(r.buf) > 2*len(stream)+8 {
			t.Errorf("%d bytes of input made a buffer of %d", len(stream), len(r.buf))
		}
	})
}

func FuzzStreamMessages(f *testing.F) {
	now := time.UnixMicro(postgresEpoch)
	f.Add(append(XLogData{Start: 1, ServerEnd: 9, Data: []byte("x")}.AppendHeader(nil, now), 'x')[headerLen:])
	f.Add([]byte("w000000000000000000000000"))
	f.Add(Keepalive{Sent: 5, ReplyRequested: true}.Append(nil, now)[headerLen:])
	f.Add(StandbyStatus{Write: 3, Flush: 2, Apply: 1}.Append(nil, now)[headerLen:])
	f.Add(Horizon{Xmin: NewFullXID(1, 3), CatalogXmin: NewFullXID(0, 1<<32-1)}.Append(nil, now)[headerLen:])
	f.Fuzz(func(t *testing.T, body []byte) {
		roundTrip(t, body, ParseKeepalive, func(m Keepalive) []byte { return m.Append(nil, now) })
		roundTrip(t, body, ParseStandbyStatus, func(m StandbyStatus) []byte { return m.Append(nil, now) })
		roundTrip(t, body, ParseHorizon, func(m Horizon) []byte { return m.Append(nil, now) })
		sentAnew := func(body []byte) (XLogData, error) { // A message goes on with the time of its sending.
			m, err := ParseXLogData(body)
			m.Time = now
			return m, err
		}
		roundTrip(t, body, sentAnew, func(m XLogData) []byte { return slices.Concat(m.AppendHeader(nil, now), m.Data) })
	})
}

func roundTrip[T any](t *testing.T, body []byte, parse func([]byte) (T, error), encode func(T) []byte) {
	t.Helper()
	m, err := parse(body)
	if err != nil {
		equal(t, "code", CodeOf(err), ProtocolViolation)
		return
	}
	again, _ := parse(encode(m)[headerLen:])
	equal(t, "message", again, m)
}

func FuzzParseHistory(f *testing.F) {
	f.Add("1\t0/300\treason\n2\t0/200\n")
	f.Fuzz(func(t *testing.T, content string) {
		h, err := ParseHistory(9, []byte(content))
		if err != nil {
			return
		}
		if h.Tip() != 9 || h.At(MaxLSN) != 9 || h.Fork(h) != MaxLSN {
			t.Errorf("history %v", h)
		}
		var file []byte
		for i, next := range h[1:] {
			file = fmt.Appendf(file, "%d\t%s\n", h[i].ID, next.Begin)
		}
		again, _ := ParseHistory(9, file)
		equal(t, "history", again, h)
	})
}

func FuzzErrorTextStaysInItsField(f *testing.F) {
	f.Add("x\x00C00000")
	f.Fuzz(func(t *testing.T, text string) {
		_ = ParseError([]byte(text))
		got := ParseError(Fatalf(SyntaxError, "%s", text).Append(nil)[headerLen:])
		if got.Code != SyntaxError || !got.Fatal || got.Detail != "" || len(got.Message) < len(text) {
			t.Errorf("got %+v", got)
		}
	})
}

// What is accepted as a start-up packet, pgproto3 reads in the same way.
func FuzzStartup(f *testing.F) {
	for _, m := range []pgproto3.Message{
		&pgproto3.StartupMessage{
			ProtocolVersion: 3<<16 | 2, Parameters: map[string]string{"user": "u", "options": "", "_pq_.x": "y"},
		},
		&pgproto3.CancelRequest{ProcessID: 7, SecretKey: []byte("12345678")},
		&pgproto3.SSLRequest{},
		&pgproto3.GSSEncRequest{},
	} {
		f.Add(Append(nil, m)[4:])
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		stream := append(binary.BigEndian.AppendUint32(nil, uint32(len(body)+4)), body...)
		packet, err := NewReader(bytes.NewReader(stream), 8, 0).NextStartup()
		switch m := packet.(type) {
		case nil:
			if e := Describe(err); !e.Fatal || e.Code == InternalError {
				t.Errorf("got %+v", e)
			}
		case CancelRequest:
			equal(t, "a cancel request", append(binary.BigEndian.AppendUint32(nil, m.ProcessID), m.SecretKey...), body[4:])
		case StartupMessage:
			equal(t, "minor version", m.MinorVersion, binary.BigEndian.Uint16(body[2:]))
			var theirs pgproto3.StartupMessage
			if err := theirs.Decode(append([]byte{0, 3, 0, 0}, body[4:]...)); err != nil && len(body) > 5 {
				t.Fatal(err)
			}
			maps.DeleteFunc(theirs.Parameters, func(name, _ string) bool { return slices.Contains(m.Extensions, name) })
			if !maps.Equal(m.Parameters, theirs.Parameters) {
				t.Errorf("got %+v, and pgproto3 %+v", m, theirs)
			}
		}
	})
}
