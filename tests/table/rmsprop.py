from tests.table.row import Row, on_gpu, stock, torch_peer

ROWS = [
    Row(
        "RMSProp",
        {"learning_rate": 0.02, "momentum": 0.5},
        [
            # Uncentered, the stock CPU kernel adds epsilon after the root in its vector loop and
            # before it in the tail, so only the centered form can vouch for a large epsilon.
            stock("RMSProp", decay=0.8, momentum=0.5, weight_decay=0.01, loss_scale=4.0),
            stock("RMSProp", learning_rate=[0.02, 0.005] * 25, momentum=0.8),
            stock("RMSProp", learning_rate=0.01, momentum=0.5, epsilon=0.1, centered=True),
            *on_gpu(stock("RMSProp", learning_rate=0.01, momentum=0.5, epsilon=0.1)),
            torch_peer(
                {"learning_rate": 0.01, "decay": 0.99, "epsilon": 1e-2, "convention": "torch"},
                "RMSprop",
                eps=1e-2,
            ),
            torch_peer(
                {
                    "learning_rate": 0.01,
                    "momentum": 0.8,
                    "epsilon": 1e-3,
                    "weight_decay": 0.1,
                    "centered": True,
                    "convention": "torch",
                },
                "RMSprop",
                alpha=0.9,
                momentum=0.8,
                eps=1e-3,
                weight_decay=0.1,
                centered=True,
            ),
        ],
        [
            ("decay", 1.5),
            ("momentum", -0.5),
            ("epsilon", 0.0),
            ("centered", "yes"),
            ("use_locking", "yes"),
            ("convention", "keras"),
        ],
    )
]
