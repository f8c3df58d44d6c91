// Checks notes and proofs with Go's own sumdb packages.
//
// Each JSON object on stdin is one check. Each line on stdout is "ok", or why that check failed.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type check struct {
	Check         string
	Key           string
	Note, Entry   []byte
	Index         int64
	Size, OldSize int64
	Root, OldRoot tlog.Hash
	Proof         []tlog.Hash
}

func (c check) run() error {
	switch c.Check {
	case "note":
		verifier, err := note.NewVerifier(c.Key)
		if err != nil {
			return err
		}
		_, err = note.Open(c.Note, note.VerifierList(verifier))
		return err
	case "inclusion":
		return tlog.CheckRecord(c.Proof, c.Size, c.Root, c.Index, tlog.RecordHash(c.Entry))
	case "consistency":
		return tlog.CheckTree(c.Proof, c.Size, c.Root, c.OldSize, c.OldRoot)
	}
	log.Fatalf("unknown check %q", c.Check)
	return nil
}

func main() {
	input := json.NewDecoder(os.Stdin)
	input.DisallowUnknownFields()
	for input.More() {
		var c check
		if err := input.Decode(&c); err != nil {
			log.Fatal(err)
		}
		if err := c.run(); err != nil {
			fmt.Printf("failed: %q\n", err.Error())
		} else {
			fmt.Println("ok")
		}
	}
}
