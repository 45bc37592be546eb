package protocol

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

func pluginOptions(t *testing.T, plugin Plugin, list string) (Selection, Omissions, error) {
	t.Helper()
	command, err := ParseCommand("START_REPLICATION SLOT s LOGICAL 0/0 " + list)
	start, logical := command.(StartLogical)
	if err != nil || !logical {
		t.Fatalf("%s: %v", list, err)
	}
	return ParsePluginOptions(plugin, start.Options, 18)
}

func TestPluginOptionsSplitIntoASelectionAndOmissions(t *testing.T) {
	for _, c := range []struct {
		plugin      Plugin
		list, named string
		omit        Omissions
	}{
		{TestDecoding, "", "its default options", Omissions{Time: true}},
		{TestDecoding, `("include-xids" 'N', "include-timestamp", "include-rewrites", "stream-changes")`,
			"its default options", Omissions{XID: true}},
		{TestDecoding, `("skip-empty-xacts", "only-local" 'tr', "only-local" 'ON')`,
			`only-local="true"`, Omissions{Time: true, Empty: true}},
		{Wal2json, `("include-transaction" '0', "include-lsn", "filter-tables")`,
			"its default options", Omissions{XID: true, Time: true}},
		{Wal2json, `("add-tables", "include-types" 'of')`,
			`add-tables="", include-types="false"`, Omissions{XID: true, Time: true, EndLSN: true}},
		{Wal2json, `("format-version", "include-transaction" '0', "include-lsn", "write-in-chunks", "actions" 'it''s')`,
			`actions="it's", format-version="2", include-lsn="true"`, Omissions{XID: true, Time: true, Frames: true}},
		{Decoderbufs, `("debug-mode")`, "its default options", Omissions{}},
	} {
		selection, omit, err := pluginOptions(t, c.plugin, c.list)
		if got := selection.PluginAndOptions(); err != nil || omit != c.omit || got != c.plugin.String()+" with "+c.named {
			t.Errorf("%s: %s, %+v, %v", c.list, got, omit, err)
		}
		// A relay downstream asks for all that the feed has, and must find the same feed.
		again, omit, err := pluginOptions(t, c.plugin, OutputOptions{Selection: selection}.List())
		if err != nil || !again.Equal(selection) || omit != (Omissions{}) {
			t.Errorf("%s: %+v, %+v, %v", OutputOptions{Selection: selection}.List(), again, omit, err)
		}
	}
}

func TestPluginOptionsThatNoFeedServes(t *testing.T) {
	for _, c := range []struct {
		plugin Plugin
		list   string
		code   SQLState
	}{
		{TestDecoding, `("stream-changes" '1')`, FeatureNotSupported},
		{TestDecoding, `("include-xids" 'o')`, InvalidParameterValue},
		{TestDecoding, `("include-xids" '')`, InvalidParameterValue},
		{Wal2json, `("skip-empty-xacts" '1')`, InvalidParameterValue},
		{Wal2json, `("format-version" '3')`, FeatureNotSupported},
		{Wal2json, `("actions" 'insert', "actions" 'update')`, FeatureNotSupported},
		{Wal2json, `("add-tables" '` + strings.Repeat("x", maxPluginOptionBytes) + `')`, ConfigurationLimitExceeded},
		{Decoderbufs, `("debug-mode" '1')`, FeatureNotSupported},
	} {
		if _, _, err := pluginOptions(t, c.plugin, c.list); CodeOf(err) != c.code {
			t.Errorf("%.50s: %v", c.list, err)
		}
	}
}

const (
	commitText   = "2026-01-31 19:35:40.017+05:30"
	documentHead = `{"xid":745,"nextlsn":"0/30","timestamp":"` + commitText + `","change":[`
	lineFields   = `,"xid":745,"timestamp":"` + commitText + `"`
)

// transactions have one transaction in each dialect, and what a consumer that asks for no field gets of it.
var transactions = []struct {
	dialect        Dialect
	messages, bare []string
}{
	{
		testDecoding{},
		[]string{"BEGIN 745", "table public.t: INSERT: v[text]:'COMMIT'", "COMMIT 745 (at " + commitText + ")"},
		[]string{"BEGIN", "table public.t: INSERT: v[text]:'COMMIT'", "COMMIT"},
	},
	{
		wal2jsonLines{},
		[]string{
			`{"action":"B"` + lineFields + "}", `{"action":"M"` + lineFields + `,"x":1}`, `{"action":"C"` + lineFields + "}",
		},
		[]string{`{"action":"B"}`, `{"action":"M","x":1}`, `{"action":"C"}`},
	},
	{wal2jsonDocuments{}, []string{documentHead + `{"kind":"insert"}]}`}, []string{`{"change":[{"kind":"insert"}]}`}},
	{
		wal2jsonDocuments{chunks: true},
		[]string{
			"{\n\t\"xid\": 745,\n\t\"nextlsn\": \"0/30\",\n\t\"timestamp\": \"" + commitText + "\",\n\t\"change\": [",
			"\t\t{\n\t\t\t\"kind\": \"insert\"}", "\t]\n}",
		},
		[]string{"{\n\t\"change\": [", "\t\t{\n\t\t\t\"kind\": \"insert\"}", "\t]\n}"},
	},
	{
		decoderbufs{}, []string{rowFields + "\x20\x03", rowFields + "\x1a\x01t\x20\x00\x2a\x7f", rowFields + "\x20\x04"},
		[]string{rowFields + "\x20\x03", rowFields + "\x1a\x01t\x20\x00\x2a\x7f", rowFields + "\x20\x04"},
	},
}

var (
	commitTime = time.Date(2026, 1, 31, 14, 5, 40, 17e6, time.UTC)
	rowFields  = "\x08\xe9\x05\x10" + string(binary.AppendUvarint(nil, uint64(commitTime.UnixMicro())))
)

func TestEachDialectPlacesATransactionAndOmitsItsFields(t *testing.T) {
	for _, c := range transactions {
		var (
			header      ItemHeader
			whole, bare []string
		)
		for i, message := range c.messages {
			lsn := LSN(0x30)
			if i == 0 { // A transaction that is one message has the LSN of its beginning.
				lsn = 0x10
			}
			var err error
			header, err = c.dialect.Describe(header, lsn, []byte(message))
			if err != nil || header.End != 0 && i+1 < len(c.messages) {
				t.Fatalf("%q: %+v, %v", message, header, err)
			}
			all := c.dialect.Edit(nil, []byte(message), Omissions{})
			less := c.dialect.Edit(nil, []byte(message), Omissions{XID: true, Time: true, EndLSN: true})
			whole, bare = append(whole, string(all.Head)+string(all.Tail)), append(bare, string(less.Head)+string(less.Tail))
		}
		got := fmt.Sprint(header.Position, header.End, header.XID, header.Empty, header.Committed.Equal(commitTime))
		if got != "0/2F 0/30 745 false true" || !slices.Equal(whole, c.messages) || !slices.Equal(bare, c.bare) {
			t.Errorf("%T: %s, %q, %q", c.dialect, got, whole, bare)
		}
	}
}

func TestADialectRefusesMessagesOutOfOrder(t *testing.T) {
	for _, c := range transactions {
		for i, message := range c.messages {
			if _, err := c.dialect.Describe(ItemHeader{Transaction: i == 0, XID: 745}, 0x30, []byte(message)); err == nil {
				t.Errorf("%q was accepted", message)
			}
		}
	}
}

func FuzzDialects(f *testing.F) {
	for _, c := range transactions {
		for _, message := range c.messages {
			f.Add([]byte(message), true)
		}
	}
	f.Fuzz(func(t *testing.T, message []byte, open bool) {
		for _, c := range transactions {
			_, err := c.dialect.Describe(ItemHeader{Transaction: open, XID: 745}, 0x30, message)
			if err != nil {
				continue
			}
			all := c.dialect.Edit(nil, message, Omissions{})
			if string(all.Head)+string(all.Tail) != string(message) {
				t.Errorf("%T changes %q", c.dialect, message)
			}
			c.dialect.Edit(nil, message, Omissions{XID: true, Time: true, EndLSN: true})
		}
	})
}
