package protocol

import (
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

// SubscriptionID tells subscriptions apart. It has the subscription's OID and its server's system identifier.
type SubscriptionID string

var tableSyncSlot = regexp.MustCompile(`^pg_(\d+)_sync_\d+_(\d+)$`)

// TableSync reports whether the name is that of a subscriber's table synchronization slot, which lasts only for the
// copy of one table.
func (n SlotName) TableSync() bool { return tableSyncSlot.MatchString(string(n)) }

// Subscription returns the subscription that a table copy's slot belongs to.
func (n SlotName) Subscription() SubscriptionID {
	return SubscriptionID(tableSyncSlot.ReplaceAllString(string(n), "$1/$2"))
}

// CopiedTable returns the table that a subscriber's statement copies. It knows the two forms that a subscriber sends:
// COPY table ... and COPY (SELECT columns FROM [ONLY] table ...).
func CopiedTable(sql string) (table QualifiedName, found bool) {
	tokens, _ := LexSQL(sql, true)
	if len(tokens) < 2 || !tokens[0].Is("copy") {
		return table, false
	}
	rest := tokens[1:]
	if rest[0].Is("(") {
		for len(rest) > 1 && !rest[0].Is("from") {
			rest = rest[1:]
		}
		rest = rest[1:]
		if len(rest) > 0 && rest[0].Is("only") {
			rest = rest[1:]
		}
	}
	if len(rest) < 3 || !rest[0].Names(rest[0].Text) || !rest[1].Is(".") || !rest[2].Names(rest[2].Text) {
		return table, false
	}
	return QualifiedName{Schema: SpellBytes(rest[0].Text), Name: SpellBytes(rest[2].Text)}, true
}

// SpellBytes writes each byte that is not UTF-8 as <hex>. That keeps names in another encoding apart in JSON.
func SpellBytes(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, n := utf8.DecodeRuneInString(text)
		if r == utf8.RuneError && n == 1 {
			fmt.Fprintf(&out, "<%x>", text[0])
		} else {
			out.WriteString(text[:n])
		}
		text = text[n:]
	}
	return out.String()
}
