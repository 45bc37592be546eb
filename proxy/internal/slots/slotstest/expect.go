package slotstest

import (
	"context"
	"errors"
	"reflect"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// Must ends the test at an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Equal fails the test unless two values are deeply equal.
func Equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

// Is fails the test unless an error is, or wraps, another.
func Is(t testing.TB, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

// Refused fails the test unless an error has an SQLSTATE.
func Refused(t testing.TB, what string, got error, want protocol.SQLState) {
	t.Helper()
	if protocol.CodeOf(got) != want {
		t.Errorf("%s:\n got %v (%s)\nwant SQLSTATE %s", what, got, protocol.CodeOf(got), want)
	}
}

// ErrWouldWait is the cause with which an Impatient context has ended.
var ErrWouldWait = errors.New("the call would have waited")

// Impatient returns a context that has ended. A call that fails with ErrWouldWait shows that it would have waited.
func Impatient() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	cancel(ErrWouldWait)
	return ctx
}
