package protocol

import (
	"fmt"
	"testing"
)

func TestParseStandbyNames(t *testing.T) {
	for text, want := range map[string]string{
		"":                                  `0 [] false`,
		"  ":                                `0 [] false`,
		"s1":                                `1 ["s1"] false`,
		"s1,S2 , 3":                         `1 ["s1" "S2" "3"] false`,
		"*":                                 `1 [] true`,
		`"*"`:                               `1 [] true`,
		"2(a,b)":                            `2 ["a" "b"] false`,
		"first 1 (a)":                       `1 ["a"] false`,
		`ANY 2 ("db-1", "a ""b"", (c)", *)`: `2 ["db-1" "a \"b\", (c)"] true`,
		`"(", "any"`:                        `1 ["(" "any"] false`,
	} {
		list := ParseStandbyNames(text)
		if got := fmt.Sprintf("%d %q %t", list.Count, list.Names, list.Wildcard); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
	if list := ParseStandbyNames("ANY 1 (Db1)"); !list.Has("dB1") || list.Has("any") || list.Has("1") {
		t.Errorf("%+v matches the wrong names", list)
	}
}
