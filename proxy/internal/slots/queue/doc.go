// Package queue reads a feed's items as one slot gets them. An item is a transaction, or a logical message outside
// one. The package changes nothing, and needs memory for one message at most.
//
// Reader is the only code that decides what a slot gets of an item. It resolves the definitions of tables, numbers the
// changes, and marks those that the consumer no longer asks for or that a skip covers. The sender passes its parts on.
// The tally for hold rules, the search for gaps, and the rows that operators see are built from the same parts, so
// they cannot disagree with what is sent. Scanner leads a Reader from feed to feed along a slot's route.
//
// A two-phase feed has a PREPARE and its end as two items. Reader gives each the feedback.Form that the slot needs.
//
// An item's changes are numbered from 1 as its share of the feed has them, whether or not the slot wants them.
// A TRUNCATE takes a number for each of its tables.
package queue
