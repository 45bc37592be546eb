package wire

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// tape is a socket whose reads return what was written to it, in random pieces and with random interruptions.
type tape struct {
	net.Conn
	data   []byte
	random *rand.Rand
}

var errInterrupted = errors.New("interrupted")

func (t *tape) Write(p []byte) (int, error) {
	t.data = append(t.data, p...)
	return len(p), nil
}

func (t *tape) Read(p []byte) (int, error) {
	if len(t.data) == 0 {
		return 0, io.EOF
	}
	switch t.random.IntN(4) {
	case 0:
		return 0, errInterrupted
	case 1:
		return 0, os.ErrDeadlineExceeded
	}
	n := copy(p, t.data[:min(len(t.data), 1+t.random.IntN(1<<t.random.IntN(18)))])
	t.data = t.data[n:]
	return n, nil
}

func (t *tape) SetReadDeadline(time.Time) error { return nil }

func TestCompressedMessagesOutlastInterruptedReads(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		socket := &tape{random: random}
		sender, receiver := New(socket, 16, 16), New(socket, 1<<random.IntN(21), protocol.MaxMessageSize)
		next := func() (protocol.Message, error) {
			for {
				if m, err := receiver.Next(); !errors.Is(err, errInterrupted) {
					return m, err
				}
			}
		}
		must(t, sender.CompressAfter(copyData("plain")))
		texts, total := make([]string, 20), 0
		for i := range texts {
			texts[i] = strings.Repeat(string(rune('a'+i)), random.IntN(1<<random.IntN(21)))
			message := copyData(texts[i])
			must(t, sender.Write(message[:3], message[3:]))
			total += len(message)
		}
		if len(socket.data) > total/10+5000 {
			t.Errorf("seed %d: %d bytes took %d", seed, total, len(socket.data))
		}
		for i, want := range append([]string{"plain"}, texts...) {
			if m, err := next(); err != nil || string(m.Body) != want {
				t.Fatalf("seed %d: message %d has %d bytes and not %d: %v", seed, i, len(m.Body), len(want), err)
			}
			receiver.Decompress()
		}
		must(t, sender.Write(copyData("cut short")))
		socket.data = socket.data[:len(socket.data)-1]
		if _, err := next(); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("seed %d: half a frame gives %v", seed, err)
		}
	}
}
