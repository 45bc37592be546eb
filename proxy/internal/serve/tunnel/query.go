package tunnel

import (
	"context"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

// Query runs a command of the relay's own, of whose result the client sees nothing. There must be an upstream session.
func (t *Tunnel) Query(ctx context.Context, sql string) ([][]string, error) {
	if err := send(ctx, t.conn, protocol.Message{Type: protocol.MsgQuery, Body: append([]byte(sql), 0)}); err != nil {
		return nil, t.abandon(ctx, err)
	}
	unbind := t.conn.BindReads(ctx, 0)
	rows, refusal, err := t.readRows()
	unbind()
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, t.abandon(ctx, context.Cause(ctx))
	case err != nil && refusal != nil:
		return nil, t.abandon(ctx, refusal)
	case err != nil:
		return nil, t.abandon(ctx, lost(err))
	case refusal != nil:
		return nil, refusal
	}
	return rows, t.deliver(ctx)
}

// readRows reads a result until the upstream is ready for a command. It sets aside the messages that are meant for
// the client.
func (t *Tunnel) readRows() (rows [][]string, refusal *protocol.Error, err error) {
	for {
		m, err := t.conn.Next()
		if err != nil {
			return nil, refusal, err
		}
		switch m.Type {
		case protocol.MsgDataRow:
			var decoded pgproto3.DataRow
			err = decoded.Decode(m.Body)
			row := make([]string, len(decoded.Values))
			for i, value := range decoded.Values {
				row[i] = string(value)
			}
			rows = append(rows, row)
		case protocol.MsgErrorResponse:
			refusal = protocol.ParseError(m.Body)
		case protocol.MsgNoticeResponse: // It is about the relay's command.
		case protocol.MsgReadyForQuery:
			if len(m.Body) == 1 {
				t.status = m.Body[0]
			}
			return rows, refusal, nil
		default:
			err = t.setAside(m)
		}
		if err != nil {
			return nil, nil, err
		}
	}
}
