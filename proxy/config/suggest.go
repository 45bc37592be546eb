package config

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// nearest returns the choice that word is most likely a misspelling of, or "" if none is close.
func nearest(word string, choices []string) string {
	word = strings.ToLower(word)
	best, bestDistance := "", 2+len(word)/5
	for _, choice := range choices {
		if d := levenshtein.ComputeDistance(word, choice); d < bestDistance {
			best, bestDistance = choice, d
		}
	}
	return best
}

// suggestKey says what to write in place of an unknown dotted key.
func suggestKey(unknown string) string {
	var keys, leaves, siblings []string
	table, leaf := splitKey(unknown)
	if leaf == "delay" || leaf == "hold" {
		return "it belongs in a [[slot]] rule"
	}
	byLeaf := map[string]string{}
	for _, s := range settings {
		sTable, sLeaf := splitKey(s.Key)
		keys, leaves = append(keys, s.Key), append(leaves, sLeaf)
		if _, taken := byLeaf[sLeaf]; !taken || sTable == table {
			byLeaf[sLeaf] = s.Key
		}
		if sTable == table {
			siblings = append(siblings, sLeaf)
		}
		if s.Flag == strings.ReplaceAll(unknown, "_", "-") {
			return didYouMean(s.Key)
		}
	}
	if key := byLeaf[nearest(leaf, leaves)]; key != "" {
		return didYouMean(key)
	}
	if key := nearest(unknown, keys); key != "" {
		return didYouMean(key)
	}
	if len(siblings) == 0 {
		siblings = keys
	}
	return "use one of: " + strings.Join(siblings, ", ")
}

func didYouMean(key string) string {
	table, leaf := splitKey(key)
	if table == "" {
		return `did you mean "` + leaf + `", above the first [table]?`
	}
	return `did you mean "` + leaf + `" in [` + table + `]?`
}

func splitKey(key string) (table, leaf string) {
	dot := strings.LastIndexByte(key, '.')
	return key[:max(dot, 0)], key[dot+1:]
}
