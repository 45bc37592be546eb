package upstream

import (
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"
)

// A relay asks its upstream relay for compression with a CopyData message outside a stream, which has the bytes of
// CompressionRequest. A relay that does not know that message ignores it, as PostgreSQL does. It would pass a start-up
// parameter on to its own upstream instead, and then get frames that it cannot read.
//
// A relay that agrees reports CompressionParameter, and sends everything after that message in protocol.Frames.
const (
	CompressionParameter = "walrelay.compression"
	CompressionMethod    = "zstd"
	CompressionRequest   = CompressionParameter + "\x00" + CompressionMethod + "\x00"
)

// Compressing returns a dialer whose streams from another relay are compressed or not.
func (d *Dialer) Compressing(on bool) *Dialer {
	other := *d
	other.compresses = on
	return &other
}

// streams reports whether a connection for that purpose carries WAL or changes.
func (p Purpose) streams() bool {
	return p == ForWAL || p == ForBackfill || p == ForMirror || strings.HasPrefix(string(p), feedSuffix)
}

// askForCompression does not wait for the answer, which comes before the next command's result. That command also
// notices a failed write.
func (c *Conn) askForCompression() {
	c.askedForCompression = true
	_ = c.Send(&pgproto3.CopyData{Data: []byte(CompressionRequest)})
}
