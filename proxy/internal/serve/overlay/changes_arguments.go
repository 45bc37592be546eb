package overlay

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

// mayUseSlots is PostgreSQL's condition for the slot functions.
const mayUseSlots = `(SELECT rolreplication OR rolsuper FROM pg_catalog.pg_roles WHERE rolname = current_user)`

// argumentsQuery yields a changesArguments, as JSON in hex. Its arguments are a function's name and those of its call.
var argumentsQuery = qualify(`SELECT encode(convert_to(json_build_object('allowed', ` + mayUseSlots + ` AND ` +
	`has_function_privilege('pg_catalog.%s (pg_catalog.name, pg_catalog.pg_lsn, integer, pg_catalog.text[])'::text, ` +
	`'EXECUTE'), 'slot', (%s)::name, 'lsn', (%s)::pg_lsn, 'rows', (%s)::int4, 'options', (%s)::text[], ` +
	`'present', CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END, ` +
	`'client_encoding', pg_client_encoding(), 'server_encoding', getdatabaseencoding(), ` +
	`'timeout', current_setting('statement_timeout'))::text, 'UTF8'), 'hex')`)

// changesArguments are the values of a call's arguments, and what the call depends on in its session.
type changesArguments struct {
	Allowed  bool              `json:"allowed"`
	Slot     protocol.SlotName `json:"slot"`
	UpToLSN  protocol.LSN      `json:"lsn"`
	UpToRows int               `json:"rows"`
	Options  json.RawMessage   `json:"options"`
	Present  protocol.LSN      `json:"present"`
	Timeout  string            `json:"timeout"`

	ClientEncoding string `json:"client_encoding"`
	ServerEncoding string `json:"server_encoding"`
}

// bound are the types and the values of a prepared statement's parameters. They are empty for a simple query.
type bound struct {
	types   []uint32
	formats []int16
	values  [][]byte
}

// evaluate has the client's session evaluate a call's arguments.
func (o *Overlay) evaluate(ctx context.Context, call changesCall, with bound) (a changesArguments, err error) {
	sql := call.arguments
	parse := pgproto3.Parse{Query: fmt.Sprintf(argumentsQuery, call.function, sql[0], sql[1], sql[2], sql[3])}
	var bind pgproto3.Bind
	for i := range with.values {
		// The server cannot tell the type of a parameter that the arguments do not use.
		oid, format, value := uint32(textOID), int16(pgproto3.TextFormat), []byte(nil)
		if slices.Contains(call.parameters, i+1) {
			oid, format, value = with.types[i], with.formats[i], with.values[i]
		}
		parse.ParameterOIDs = append(parse.ParameterOIDs, oid)
		bind.ParameterFormatCodes, bind.Parameters = append(bind.ParameterFormatCodes, format), append(bind.Parameters, value)
	}
	rows, err := o.runHidden(ctx, &parse, &bind)
	if err != nil {
		return a, err
	}
	if len(rows) != 1 || len(rows[0]) != 1 {
		return a, protocol.Errorf(protocol.FeatureNotSupported, "the arguments of %s must not return sets", call.function)
	}
	text, err := hex.DecodeString(rows[0][0])
	return a, errors.Join(err, json.Unmarshal(text, &a))
}

// sendsUTF8 reports whether the server understands UTF-8 from a session with the client's encoding.
func (a changesArguments) sendsUTF8() bool {
	const unconverted = "SQL_ASCII"
	return a.ClientEncoding == "UTF8" || a.ServerEncoding == unconverted ||
		a.ClientEncoding == unconverted && a.ServerEncoding == "UTF8"
}

// options returns the plugin's options, or PostgreSQL's error for their array.
func (a changesArguments) options() (options []protocol.Option, err error) {
	var texts []*string
	switch err := json.Unmarshal(a.Options, &texts); {
	case err != nil:
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "array must be one-dimensional")
	case texts == nil:
		return nil, protocol.Errorf(protocol.NullValueNotAllowed, "options array must not be null")
	case slices.Contains(texts, nil):
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "array must not contain nulls")
	case len(texts)%2 != 0:
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "array must have even number of elements")
	// The options are in UTF-8 here, and a feed sends them to the upstream as they are.
	case !a.sendsUTF8() && bytes.ContainsFunc(a.Options, func(r rune) bool { return r >= utf8.RuneSelf }):
		return nil, protocol.Errorf(protocol.FeatureNotSupported,
			"options outside ASCII need the client_encoding UTF8 for a slot in the relay")
	}
	for pair := range slices.Chunk(texts, 2) {
		options = append(options, protocol.Option{Name: *pair[0], Value: *pair[1], HasValue: true})
	}
	return options, nil
}
