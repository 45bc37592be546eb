package protocol

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/jackc/pgx/v5/pgproto3"
)

// MessageType is the first byte of a message. Some bytes mean one thing from a
// client and another from a server.
type MessageType byte

// Types that both sides send.
const (
	MsgCopyData MessageType = 'd'
	MsgCopyDone MessageType = 'c'
)

// Types that a client sends.
const (
	MsgBind         MessageType = 'B'
	MsgClose        MessageType = 'C'
	MsgCopyFail     MessageType = 'f'
	MsgDescribe     MessageType = 'D'
	MsgExecute      MessageType = 'E'
	MsgFlush        MessageType = 'H'
	MsgFunctionCall MessageType = 'F'
	MsgParse        MessageType = 'P'
	MsgPassword     MessageType = 'p'
	MsgQuery        MessageType = 'Q'
	MsgSync         MessageType = 'S'
	MsgTerminate    MessageType = 'X'
)

// Types that a server sends.
const (
	MsgCommandComplete      MessageType = 'C'
	MsgCopyBothResponse     MessageType = 'W'
	MsgDataRow              MessageType = 'D'
	MsgErrorResponse        MessageType = 'E'
	MsgNoticeResponse       MessageType = 'N'
	MsgParameterDescription MessageType = 't'
	MsgParameterStatus      MessageType = 'S'
	MsgReadyForQuery        MessageType = 'Z'
)

// headerLen is the type byte and the length, which counts itself but not the type.
const headerLen = 5

// Message is one framed message.
type Message struct {
	Type MessageType
	Body []byte
}

// Append encodes m.
func (m Message) Append(dst []byte) []byte {
	return append(m.AppendHeader(dst), m.Body...)
}

// AppendHeader encodes everything up to Body.
func (m Message) AppendHeader(dst []byte) []byte { return appendHeader(dst, m.Type, len(m.Body)) }

// Text decodes a body that is one zero-terminated string, as a Query's is.
func (m Message) Text() (string, error) {
	if end := bytes.IndexByte(m.Body, 0); end < 0 || end != len(m.Body)-1 {
		return "", Fatalf(ProtocolViolation, "invalid string in message")
	}
	return string(m.Body[:len(m.Body)-1]), nil
}

func appendHeader(dst []byte, t MessageType, bodyLen int) []byte {
	return binary.BigEndian.AppendUint32(append(dst, byte(t)), uint32(bodyLen+4))
}

// Append encodes messages that the relay built. Those are far below the
// protocol's size limits, so it panics if one cannot be encoded.
func Append(dst []byte, messages ...pgproto3.Message) []byte {
	for _, m := range messages {
		var err error
		if dst, err = m.Encode(dst); err != nil {
			panic(fmt.Sprintf("encode %T: %v", m, err))
		}
	}
	return dst
}
