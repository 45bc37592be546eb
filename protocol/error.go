package protocol

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"
)

// SQLState is PostgreSQL's five-character error code.
type SQLState string

// The codes that the relay sends or acts on, under PostgreSQL's names.
const (
	UnableToConnect              SQLState = "08001"
	ConnectionFailure            SQLState = "08006"
	ProtocolViolation            SQLState = "08P01"
	FeatureNotSupported          SQLState = "0A000"
	NullValueNotAllowed          SQLState = "22004"
	InvalidParameterValue        SQLState = "22023"
	InvalidAuthorization         SQLState = "28000"
	InvalidPassword              SQLState = "28P01"
	InvalidCatalogName           SQLState = "3D000"
	InsufficientPrivilege        SQLState = "42501"
	SyntaxError                  SQLState = "42601"
	InvalidName                  SQLState = "42602"
	NameTooLong                  SQLState = "42622"
	UndefinedObject              SQLState = "42704"
	DuplicateObject              SQLState = "42710"
	ReservedName                 SQLState = "42939"
	DiskFull                     SQLState = "53100"
	TooManyConnections           SQLState = "53300"
	ConfigurationLimitExceeded   SQLState = "53400"
	ProgramLimitExceeded         SQLState = "54000"
	ObjectNotInPrerequisiteState SQLState = "55000"
	ObjectInUse                  SQLState = "55006"
	LockNotAvailable             SQLState = "55P03"
	QueryCanceled                SQLState = "57014"
	AdminShutdown                SQLState = "57P01"
	CannotConnectNow             SQLState = "57P03"
	UndefinedFile                SQLState = "58P01"
	InternalError                SQLState = "XX000"
	DataCorrupted                SQLState = "XX001"
)

// Transient reports whether the code is of a class that says nothing about the
// command: trouble with the connection, the login, resources, a lock or an operator.
func (s SQLState) Transient() bool {
	return s == ObjectInUse || len(s) < 2 || slices.Contains([]SQLState{"08", "28", "40", "53", "57"}, s[:2])
}

// Error is an ErrorResponse, received or to be sent.
type Error struct {
	Code    SQLState `json:"code"`
	Message string   `json:"message"`
	Detail  string   `json:"detail,omitempty"`
	Hint    string   `json:"hint,omitempty"`
	// Fatal says that the connection ends after the error.
	Fatal bool `json:"-"`
}

// Errorf returns an error that ends one command.
func Errorf(code SQLState, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Fatalf returns an error that ends the connection.
func Fatalf(code SQLState, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...), Fatal: true}
}

func (e *Error) Error() string { return e.Message }

// WithDetail sets the detail, in whole sentences, and returns e.
func (e *Error) WithDetail(format string, args ...any) *Error {
	e.Detail = fmt.Sprintf(format, args...)
	return e
}

// WithHint sets the remedy, in whole sentences, and returns e.
func (e *Error) WithHint(format string, args ...any) *Error {
	e.Hint = fmt.Sprintf(format, args...)
	return e
}

// CodeOf returns the SQLSTATE of the Error in err's chain, or "" if there is none.
func CodeOf(err error) SQLState {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return ""
}

// Describe flattens err: its whole text, with the code, detail and hint of the
// Error in its chain. Without one the code is InternalError.
func Describe(err error) *Error {
	flat := Error{Code: InternalError}
	if e, ok := errors.AsType[*Error](err); ok {
		flat = *e
	}
	flat.Message = err.Error()
	return &flat
}

// Append encodes e as an ErrorResponse.
func (e *Error) Append(dst []byte) []byte {
	severity := "ERROR"
	if e.Fatal {
		severity = "FATAL"
	}
	// A zero byte would end a field early and let the rest pose as other fields.
	clean := strings.NewReplacer("\x00", `\0`).Replace
	return Append(dst, &pgproto3.ErrorResponse{
		Severity: severity, SeverityUnlocalized: severity,
		Code: string(e.Code), Message: clean(e.Message), Detail: clean(e.Detail), Hint: clean(e.Hint),
	})
}

// ParseError decodes the body of an ErrorResponse. A malformed one yields a
// ProtocolViolation.
func ParseError(body []byte) *Error {
	var m pgproto3.ErrorResponse
	if err := m.Decode(body); err != nil {
		return Fatalf(ProtocolViolation, "malformed error message: %v", err)
	}
	return &Error{
		Code: SQLState(m.Code), Message: m.Message, Detail: m.Detail, Hint: m.Hint,
		Fatal: m.SeverityUnlocalized == "FATAL" || m.SeverityUnlocalized == "PANIC",
	}
}
