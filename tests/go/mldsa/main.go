// Cosigns with ML-DSA-44 by torchwood, since litewitness's ssh-agent holds only Ed25519 keys.
//
//	mldsa NAME              prints the vkey
//	mldsa NAME checkpoint   prints a cosignature on the checkpoint's text, read from stdin
//	mldsa NAME subtree      prints one with no time, on the same tree
package main

import (
	"crypto/mldsa"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"os"

	"filippo.io/torchwood"
	"golang.org/x/mod/sumdb/note"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	name := os.Args[1]
	seed := sha256.Sum256([]byte(name))
	signer := must(torchwood.NewCosignatureSigner(name, must(mldsa.NewPrivateKey(mldsa.MLDSA44(), seed[:]))))
	if len(os.Args) == 2 {
		fmt.Println(signer.Verifier())
		return
	}
	text := string(must(io.ReadAll(os.Stdin)))
	if os.Args[2] == "subtree" {
		head := must(torchwood.ParseCheckpoint(text))
		os.Stdout.Write(must(signer.SignSubtree(head.Origin, 0, head.N, head.Hash)))
		return
	}
	os.Stdout.Write(must(note.Sign(&note.Note{Text: text}, signer))[len(text)+1:])
}
