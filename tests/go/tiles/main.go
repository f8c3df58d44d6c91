// Reads a published log with Go's own tile reader, which checks each tile against the root.
//
// Usage: tiles FOLDER SIZE... It prints the root at each of those earlier sizes.
package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/tlog"
)

type folder string

func (folder) Height() int                     { return 8 }
func (folder) SaveTiles([]tlog.Tile, [][]byte) {}

func (f folder) ReadTiles(tiles []tlog.Tile) (data [][]byte, err error) {
	for _, tile := range tiles {
		// C2SP leaves the height out of the path.
		path := strings.Replace(tile.Path(), "tile/8/", "tile/", 1)
		data = append(data, must(os.ReadFile(filepath.Join(string(f), path))))
	}
	return data, nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	lines := strings.Split(string(must(os.ReadFile(filepath.Join(os.Args[1], "checkpoint")))), "\n")
	tree := tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
	reader := tlog.TileHashReader(tree, folder(os.Args[1]))
	for _, size := range os.Args[2:] {
		fmt.Println(must(tlog.TreeHash(must(strconv.ParseInt(size, 10, 64)), reader)))
	}
}
