package protocol

import (
	"bytes"
	"encoding/binary"
	"strings"
)

// maxStartupLen is PostgreSQL's limit on a start-up packet.
const maxStartupLen = 10000

// The codes that stand in a start-up packet in place of a protocol version.
const (
	cancelRequestCode = 1234<<16 | 5678
	sslRequestCode    = 1234<<16 | 5679
	gssEncRequestCode = 1234<<16 | 5680
)

// StartupPacket is the first thing that a client sends: a StartupMessage, a
// CancelRequest, an SSLRequest or a GSSENCRequest.
type StartupPacket interface{ startupPacket() }

// StartupMessage asks for a session in protocol version 3.
type StartupMessage struct {
	MinorVersion uint16
	Parameters   map[string]string
	// Extensions are the names of the "_pq_." options, which Parameters leaves out.
	Extensions []string
}

// CancelRequest asks to interrupt another connection's command.
type CancelRequest struct {
	ProcessID uint32
	SecretKey []byte
}

// SSLRequest asks for TLS.
type SSLRequest struct{}

// GSSENCRequest asks for GSSAPI encryption.
type GSSENCRequest struct{}

func (StartupMessage) startupPacket() {}
func (CancelRequest) startupPacket()  {}
func (SSLRequest) startupPacket()     {}
func (GSSENCRequest) startupPacket()  {}

// NextStartup reads a packet that has no type byte. The result owns its memory.
func (r *Reader) NextStartup() (StartupPacket, error) {
	frame, err := r.frame(0, maxStartupLen)
	if err != nil {
		return nil, err
	}
	if len(frame) < 8 {
		return nil, Fatalf(ProtocolViolation, "invalid length of startup packet")
	}
	code, rest := binary.BigEndian.Uint32(frame[4:]), frame[8:]
	switch {
	case code == sslRequestCode:
		return SSLRequest{}, nil
	case code == gssEncRequestCode:
		return GSSENCRequest{}, nil
	case code == cancelRequestCode && len(rest) < 8:
		return nil, Fatalf(ProtocolViolation, "invalid length of cancel request packet")
	case code == cancelRequestCode:
		return CancelRequest{ProcessID: binary.BigEndian.Uint32(rest), SecretKey: bytes.Clone(rest[4:])}, nil
	case code>>16 != 3:
		return nil, Fatalf(FeatureNotSupported,
			"unsupported frontend protocol %d.%d: server supports protocol 3", code>>16, uint16(code))
	}
	return parseStartupMessage(uint16(code), string(rest))
}

func parseStartupMessage(minor uint16, rest string) (StartupPacket, error) {
	m := StartupMessage{MinorVersion: minor, Parameters: map[string]string{}}
	for rest != "\x00" {
		fields := strings.SplitN(rest, "\x00", 3)
		if len(fields) < 3 || fields[0] == "" {
			return nil, Fatalf(ProtocolViolation, "invalid startup packet layout: expected terminator as last byte")
		}
		if strings.HasPrefix(fields[0], "_pq_.") {
			m.Extensions = append(m.Extensions, fields[0])
		} else {
			m.Parameters[fields[0]] = fields[1]
		}
		rest = fields[2]
	}
	return m, nil
}
