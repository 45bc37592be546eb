// Package admin has the requests and results of the operators' commands, as they appear in JSON.
// Package adminclient runs those commands.
package admin
