package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/proxy/admin"
)

// problemsText lists the relay's problems, each with its cause and its remedy.
func problemsText(problems []admin.Problem) (text string) {
	if len(problems) == 0 {
		return "no problems\n"
	}
	for _, p := range problems {
		cause := p.Cause
		if p.Server != "" {
			cause = p.Server + ": " + cause
		}
		text += entryText(p.Level, fmt.Sprintf("%s [%s, for %s]", cause, p.Kind, age(p.Since)), p.Detail, p.Remedy)
	}
	return "problems:\n" + text
}

// problemsOf lists the problems that the relay's slots or its feeds have, if there are any. noun is slot or feed.
func problemsOf(noun string, all []admin.Problem) string {
	chosen := slices.DeleteFunc(slices.Clone(all), func(p admin.Problem) bool {
		_, ofSetup := p.Kind.SetupTopic()
		return ofSetup || !strings.HasPrefix(p.Subject, noun+" ")
	})
	if len(chosen) == 0 {
		return ""
	}
	return problemsText(chosen)
}

// entryText formats a problem, or a finding of walrelay check. detail and hint may be empty.
func entryText(level admin.Level, message, detail, hint string) string {
	text := fmt.Sprintf("  %-8s %s\n", level, harmless(message))
	if detail != "" {
		text += fmt.Sprintf("  %-8s detail: %s\n", "", harmless(detail))
	}
	if hint != "" {
		text += fmt.Sprintf("  %-8s hint: %s\n", "", harmless(hint))
	}
	return text
}
